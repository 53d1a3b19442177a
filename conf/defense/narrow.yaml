# Inference, audit: for features, each client sends only a few values.
_target_: vfl_repro.inference.NarrowEmbedding
width: 2  # the values that a client sends
