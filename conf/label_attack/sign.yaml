# Where the server only sums logits, the one negative entry is the label.
sign:
  _target_: vfl_repro.inference.Sign
  scale: batch  # divide each gradient by the typical norm in its batch, which keeps its size
