# @package _global_
# Evasion: the strongest attacker at a small budget, for auditing any dataset.
defaults:
  - override /bandit: linear_ts
  - override /attack: corner

threat: {queries: 100}
rounds: 200
