# New rows: a classifier of the client's own, trained on the labels that it has inferred.
self_training:
  _target_: vfl_repro.inference.SelfTraining
