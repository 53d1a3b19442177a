# Matches one batch's gradient by cosine distance (Geiping et al. 2020).
_target_: vfl_repro.leakage.single_batch.InvertingGradients
steps: 1000  # of Adam, for each batch
tv: 0.01  # weight of the mean total variation
step_size: 0.03  # Adam's learning rate
