# The paper's attack, with the settings of its authors' code.
_target_: vfl_repro.evasion.Nes
population: 20  # probes for each estimate
sigma: 0.1  # their spread
step: 0.25  # the length of a step
momentum: 0.0  # the share of the last direction that is added to the next
update: sign  # step by the estimate's sign (the authors' code) or by the gradient (the paper)
loss: margin  # or cross_entropy
units: ${by_protocol:bound,absolute}  # of sigma and step
noise: ${by_protocol:shared,own}  # of the probes: shared by the samples, or each one's own
