# A decoder trained on the known rows.
decoder:
  _target_: vfl_repro.inference.Decoder
  steps: 2000  # at most; 0 leaves a linear decoder
  width: 256  # of its hidden layers
