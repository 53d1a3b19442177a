# A clone of the bottom and the inputs, fitted in turn.
unsplit:
  _target_: vfl_repro.inference.UnSplit
  turns: 20
  steps: 15  # for each of the two in a turn
  smoothness: 0.1  # the prior's weight
