# A search for the input, by a server that has the client's bottom.
inversion:
  _target_: vfl_repro.inference.Inversion
  steps: 600  # of the search
  smoothness: 3.0  # of images
