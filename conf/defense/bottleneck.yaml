# Inference: a Gaussian bottleneck on each embedding, with its KL divergence in the loss.
_target_: vfl_repro.inference.Bottleneck
weight: 0.01  # of the divergence
protects: ${oc.select:secret,labels}  # labels or features
