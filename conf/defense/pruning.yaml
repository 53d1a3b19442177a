# Leakage: zero the smallest entries of each tensor's gradient.
_target_: vfl_repro.leakage.defenses.Pruning
share: 0.9
