# Inference, audit: a penalty on the distance correlation between embeddings and the secret.
_target_: vfl_repro.inference.DistanceCorrelation
weight: 0.3  # of the penalty
protects: ${oc.select:secret,labels}  # labels or features
