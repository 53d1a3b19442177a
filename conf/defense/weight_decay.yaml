# Inference, audit: for membership, pulls every weight towards 0.
_target_: vfl_repro.inference.WeightDecay
weight: 0.01  # added to Adam's weight decay
