# Inference, audit: for labels, noise along each gradient that evens out the norms. Its authors filed a patent.
_target_: vfl_repro.inference.MaxNorm
