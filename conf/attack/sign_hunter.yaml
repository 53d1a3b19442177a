# Flips ever smaller blocks of a corner (Al-Dujaili and O'Reilly 2020).
_target_: vfl_repro.evasion.SignHunter
