# Two classes: the rarer has the larger gradients.
norm:
  _target_: vfl_repro.inference.Norm
  epoch: 1  # the epoch that is read; null joins them all
