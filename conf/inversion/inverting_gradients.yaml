# Geiping et al. 2020.
_target_: vfl_repro.leakage.single_batch.InvertingGradients
steps: 1000
tv: 0.01  # weight of the mean total variation
step_size: 0.03
