# Always plays one arm.
_target_: vfl_repro.bandits.FixedArm
arm: 0  # numbered from 0, in lexicographic order
clients: null  # or the clients themselves, numbered from 1: [1,7]
