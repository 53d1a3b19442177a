# @package _global_
# Evasion: the E-TS paper's main setting. The pool spares most of its 192 million queries.
defaults:
  - override /dataset: fashion_mnist
  - override /model: paper
  - override /bandit: ets
  - override /attack: nes

threat: {goal: targeted, corrupt: 2, beta: 0.15, queries: 2000}
pool: 256
