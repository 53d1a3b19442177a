# UCB1.
_target_: vfl_repro.bandits.Ucb
scale: 1.0  # multiplies UCB1's bonus
