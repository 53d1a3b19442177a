# Evasion: the server returns only the predicted class.
_target_: vfl_repro.evasion.LabelOnly
