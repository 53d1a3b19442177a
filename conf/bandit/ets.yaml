# The paper's E-TS: Thompson sampling, kept to the competitive arms after a warm-up.
_target_: vfl_repro.bandits.EmpiricalMaxTS
warmup: ${oc.select:dataset.warmup,null}  # t0; null is twice the number of arms
posterior: ${by_protocol:variance,std}  # 1/(n+1) is the variance (the paper) or the std (its authors' code)
scale: 1.0  # multiplies the posterior's standard deviation
maximum: ${by_protocol:real,integer}  # an integer running maximum stays 0 until a reward is 1
competitive: ${by_protocol:paper,authors}  # whose rule picks the competitive set
