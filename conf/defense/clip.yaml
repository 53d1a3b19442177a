# Evasion, audit: the top clips each value that it receives to its range on training data. Nothing is trained.
_target_: vfl_repro.evasion.Clipping
