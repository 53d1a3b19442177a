# Reads only the predicted class.
_target_: vfl_repro.evasion.LabelSearch
noise: 1.0  # the largest random share of a direction
trust: 1.0  # the weight of corners that changed a label, against that of class means
