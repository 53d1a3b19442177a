# Adds one client at a time, trying each with random partners.
_target_: vfl_repro.bandits.Greedy
trials: 5  # plays of each candidate before a client is added
