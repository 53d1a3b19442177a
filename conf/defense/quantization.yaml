# Leakage: round each tensor's gradient to a few levels.
_target_: vfl_repro.leakage.defenses.Quantization
bits: 4
