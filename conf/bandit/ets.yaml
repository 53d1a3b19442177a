_target_: vfl_repro.bandits.EmpiricalMaxTS
warmup: ${oc.select:dataset.warmup,null}  # t0; null is twice the number of arms
posterior: variance  # 1/(n+1) is the variance (the paper) or the std (its authors' code)
scale: 1.0  # multiplies the posterior's standard deviation
