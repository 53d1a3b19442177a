# Evasion: Gaussian noise on the log-probabilities.
_target_: vfl_repro.evasion.ReplyNoise
sigma: 0.3  # the noise's standard deviation
