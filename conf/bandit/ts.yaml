# Gaussian Thompson sampling.
_target_: vfl_repro.bandits.ThompsonSampling
posterior: ${by_protocol:variance,std}  # 1/(n+1) is the variance (the paper) or the std (its authors' code)
scale: 1.0  # multiplies the posterior's standard deviation
