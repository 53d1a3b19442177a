# @package _global_
# What leaks of the labels, of a party's features, or of who was in the training set.
defaults:
  - /dataset: digits
  - /model: small
  - /label_attack: [norm, direction, clusters, across_epochs, pursuit, sign, embeddings, completion, self_training]
  - /feature_attack: [decoder, inversion, unsplit]
  - /defense: none
  - _self_

study: inference
secret: labels  # what the attacker is after: labels, features or membership
party: 1  # a number or name: the curious client for labels, the one spied on for features
messages: null  # a recording of your own training, which is attacked in place of one here: see docs/recording.md
known_rows: null  # of the party's features, known to the server; null is 5%, and at least 200
scored_rows: 2000  # on which feature attacks are scored
reference_pairs: 4  # of models that the attack on membership trains, each pair on complementary halves
