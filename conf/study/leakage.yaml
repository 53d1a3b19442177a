# @package _global_
# The server rebuilds private images or rows from gradients.
defaults:
  - /dataset: digits
  - /model: cafe
  - /federation: vertical
  - /inversion: solve
  - /defense: none
  - /protocol: strict
  - _self_

study: leakage
images: 80  # private images, over all workers
batch_size: 40  # images a round, over all workers
rounds: null  # at most; null follows from images and the inversion
labels_given: false  # whether the server gets each batch's labels
learning_rate: 0.0  # while the server watches; 0 freezes the model
optimizer: sgd  # or adam
trained_rounds: 0  # of training before the server starts to watch
accuracy_rounds: 0  # if set, also train a model this long under the defence, and report its accuracy
batch_statistics: true  # with model=small, paper or own: batch norm is in training mode
peer: true  # on a table, TabLeak's method attacks the same rows too
