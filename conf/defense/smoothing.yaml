# Evasion: Gaussian noise on the embeddings, then a vote.
_target_: vfl_repro.evasion.Smoothing
sigma: 0.5  # a multiple of the clean embeddings' standard deviation
votes: 10  # noisy copies of each query
