# Evasion: the server refuses a query near an earlier one for the same sample.
_target_: vfl_repro.evasion.RepeatGuard
radius: 0.1  # a share of the length of the sample's joined embedding
history: 32  # answered queries remembered for each sample
refuse: true  # false repeats the earlier reply, and true refuses
