# Evasion: the top model's dropout stays on; if it has none, embeddings are dropped.
_target_: vfl_repro.evasion.InferenceDropout
rate: 0.3  # the share of values that are dropped
