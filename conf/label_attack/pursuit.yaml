# Any classes: groups of the classes' sizes, in all the gradients that a row received.
pursuit:  # in faint directions, behind a penalty such as the bottleneck
  _target_: vfl_repro.inference.Pursuit
mixture:  # in the pooled epochs, under noise
  _target_: vfl_repro.inference.Mixture
