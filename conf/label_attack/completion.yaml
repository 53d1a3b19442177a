# A head on the client's trained bottom, from a few known labels.
completion:
  _target_: vfl_repro.inference.Completion
  labels: null  # for each class; null is 4 for images, and otherwise 20
