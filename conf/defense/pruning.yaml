# Leakage and inference: zero the smallest entries of each message.
_target_: vfl_repro.leakage.defenses.Pruning
share: 0.9
