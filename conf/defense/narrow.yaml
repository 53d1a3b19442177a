# Feature inference: each client sends only a few values.
_target_: vfl_repro.inference.NarrowEmbedding
width: 2
