_target_: vfl_repro.bandits.RandomArm
