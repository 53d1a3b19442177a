# Leakage: clip each entry to that of the same rank in a Gaussian vector (Jin et al. 2021).
_target_: vfl_repro.leakage.defenses.FakeGradients
sigma: 1.1  # times each tensor's root mean square
tau: 1.0  # times each tensor's norm
candidates: 2  # ν
max_draws: 2  # after so many draws the nearest vector is taken, however far it is
