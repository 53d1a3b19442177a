# Inference, audit: for labels, clients train their bottoms alone, and the server only the top.
_target_: vfl_repro.inference.NoGradients
