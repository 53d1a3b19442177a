# @package _global_
# A bandit on Gaussian arms, without a model.
defaults:
  - /bandit: ets
  - /protocol: strict
  - _self_

study: simulation
rounds: 5000  # each plays one arm
arms: 100  # at most 1,000,000
clients: null  # with `corrupt`, replaces `arms` by all sets of clients, their means shuffled
corrupt: null  # the clients in each such set
levels: 100  # the means are 0, 1/levels, 2/levels ... repeated; fewer arms spread evenly
best_mean: null  # if set, the last arm's mean
variance: 0.1  # of the Gaussian rewards, which are clipped to [0, 1]
means_seed: 0  # shuffles the means among sets of clients
