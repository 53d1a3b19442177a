# Leakage, inference: round each message to a few levels.
_target_: vfl_repro.leakage.defenses.Quantization
bits: 4  # there are 2^bits − 1 levels
