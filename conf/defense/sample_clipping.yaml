# Leakage: clip each sample's gradient and add Gaussian noise, which earns an ε.
_target_: vfl_repro.leakage.privacy.SampleClipping
clip: 1.0  # of each sample's gradient norm
sigma: 1.0  # the spread of the noise on the batch's sum, as a multiple of clip
delta: 1.0e-5  # the δ at which ε is reported
