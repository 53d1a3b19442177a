# Label inference: randomised response, drawn once for the whole training.
_target_: vfl_repro.inference.LabelDP
epsilon: 1.0
