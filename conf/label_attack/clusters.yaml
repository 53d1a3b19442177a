# Any classes: clusters of the gradients' directions.
clusters:
  _target_: vfl_repro.inference.Clusters
  epoch: 1  # the epoch that is read; null joins them all
axes:  # for more than two classes, where noise may have turned a gradient round
  _target_: vfl_repro.inference.Axes
  epoch: 1  # the epoch that is read; null joins them all
