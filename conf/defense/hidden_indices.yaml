# Leakage: the server does not learn which images a batch holds.
_target_: vfl_repro.leakage.defenses.HiddenIndices
