# Two classes or more: the attacks norm, direction and clusters, on all the gradients that a row received.
norm_across:
  _target_: vfl_repro.inference.Norm
direction_across:
  _target_: vfl_repro.inference.Direction
  scale: batch  # divide by the batch's typical norm; sample divides by the gradient's own
clusters_across:
  _target_: vfl_repro.inference.Clusters
  scale: sample  # divide each gradient by its own norm
weighted_clusters_across:
  _target_: vfl_repro.inference.Clusters
  scale: batch  # divide each gradient by the typical norm in its batch, which keeps its size
axes_across:
  _target_: vfl_repro.inference.Axes
