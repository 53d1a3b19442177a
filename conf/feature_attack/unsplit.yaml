# A clone of the bottom and the inputs, fitted in turn.
unsplit:
  _target_: vfl_repro.inference.UnSplit
  turns: 20  # how often each of the two is fitted
  steps: 15  # for each of the two in a turn
  smoothness: 0.1  # the prior's weight
