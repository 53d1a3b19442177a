# Two classes: the top singular direction of the normalised gradients.
direction:
  _target_: vfl_repro.inference.Direction
  epoch: 1  # the epoch that is read; null joins them all
