# Leakage: the small sigmoid network on which DLG was published.
_target_: vfl_repro.models.lenet.LeNet
