# Backdoor, audit: an embedding far from its client's mean, by Mahalanobis, is replaced by that mean.
_target_: vfl_repro.backdoor.OutlierFilter
quantile: 0.98  # the share of the training rows' embeddings that pass
