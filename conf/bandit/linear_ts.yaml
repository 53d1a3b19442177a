# Thompson sampling on a weight for each client and pair, for too many arms to list.
_target_: vfl_repro.bandits.LinearTS
client_scale: 0.05  # prior standard deviation of a client's weight
pair_scale: 0.007  # and of a pair's; 0 drops the pairs
noise: 0.02  # standard deviation of a reward around the model's value
