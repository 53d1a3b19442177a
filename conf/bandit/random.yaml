# Plays an arm at random.
_target_: vfl_repro.bandits.RandomArm
