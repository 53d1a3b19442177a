# Where the server only sums logits, the one negative entry is the label.
sign:
  _target_: vfl_repro.inference.Sign
  scale: batch
