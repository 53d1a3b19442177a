# The paper's attack, with the settings of its authors' code.
_target_: vfl_repro.evasion.Nes
population: 20  # probes for each estimate
sigma: 0.1  # their spread, as a share of the bound
step: 0.25  # as a share of the bound
momentum: 0.0
update: sign  # step by the estimate's sign (the authors' code) or by the gradient (the paper)
loss: margin  # or cross_entropy
