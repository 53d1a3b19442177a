# Flips ever fewer random columns (after Andriushchenko et al. 2020).
_target_: vfl_repro.evasion.Square
share: 0.1  # of the columns flipped at first; it halves on the original's schedule
