# @package _global_
# Evasion: 14 of 28 clients: 40 million arms, which no bandit can list.
defaults:
  - override /dataset: fashion_mnist
  - override /bandit: linear_ts
  - override /attack: sign_hunter

dataset: {clients: 28}
threat: {corrupt: 14, beta: 0.05, queries: 100}
rounds: 300
