# Leakage, inference: zero the smallest entries of each message.
_target_: vfl_repro.leakage.defenses.Pruning
share: 0.9  # of the entries that are zeroed
