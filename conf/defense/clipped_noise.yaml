# Leakage, audit: clip the batch's gradient, and add Gaussian noise.
_target_: vfl_repro.leakage.defenses.ClippedNoise
clip: 3.0  # largest norm
sigma: 1.0e-3  # per entry
