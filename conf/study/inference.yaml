# @package _global_
defaults:
  - /dataset: digits
  - /model: small
  - /label_attack: [norm, direction, clusters, across_epochs, pursuit, sign, embeddings, completion]
  - /feature_attack: [decoder, inversion, unsplit]
  - /defense: none
  - _self_

study: inference
secret: labels  # or features
party: 1  # a number or name: the curious client for labels, the one spied on for features
known_rows: null  # of the party's features, known to the server; null is 5%, and at least 200
scored_rows: 2000  # on which feature attacks are scored
