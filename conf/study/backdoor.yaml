# @package _global_
# A party cheats in training, beside an honest twin that shows what it gets without.
defaults:
  - /dataset: digits
  - /model: small
  - /backdoor_attack: swap
  - /defense: none
  - _self_

study: backdoor
party: 1  # the client that cheats, by name or by number from 1
target: 0  # the class that it wants, by name or by number from 0
rate: 0.01  # the share of the training rows that it may alter
trigger: embedding  # or features, which sets raw columns to valid values
known_rows: 1  # training rows that it knows to be of the target class; null is all
steps: 50  # of each search for a trigger that is optimised against the model and its defence
export: null  # a folder for the honest twin of separate_vote or unanimity; true is the run's own
