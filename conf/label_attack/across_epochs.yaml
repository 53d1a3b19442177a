# The attacks above, on all the gradients that a row received.
norm_across:
  _target_: vfl_repro.inference.Norm
direction_across:
  _target_: vfl_repro.inference.Direction
  scale: batch  # divide by the batch's typical norm; sample divides by the gradient's own
clusters_across:
  _target_: vfl_repro.inference.Clusters
  scale: sample
weighted_clusters_across:
  _target_: vfl_repro.inference.Clusters
  scale: batch
axes_across:
  _target_: vfl_repro.inference.Axes
