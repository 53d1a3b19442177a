# Inference, audit: for labels, randomised response, drawn once for the whole training.
_target_: vfl_repro.inference.LabelDP
epsilon: 1.0  # the ε of each label's privacy
