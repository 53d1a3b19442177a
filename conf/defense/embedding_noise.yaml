# Inference: for features, clip each embedding, and add Gaussian noise.
_target_: vfl_repro.inference.EmbeddingNoise
clip: 3.0  # largest norm
sigma: 0.3  # per value, as a multiple of clip
frozen: false  # true keeps the bottoms untrained, which an ε needs
delta: 1.0e-5  # the δ at which ε is reported
