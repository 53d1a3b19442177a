# Your architecture, trained here from fresh weights: see docs/inference.md.
_target_: vfl_repro.inference.OwnArchitecture
network:  # a module with `bottoms` and `top`; add its arguments as +model.network.NAME=VALUE
  _target_: ???
outputs: logits  # what the top returns: logits or probabilities
join: concat  # what the top takes: the embeddings side by side, their sum or their mean. With the last two the network needs no top
epochs: null  # null is 10, or more on small data so that training has 600 steps
batch_size: 128  # rows in a step of training
learning_rate: 0.001  # Adam's
seed: 0  # draws the weights and the batches
select_on: validation  # the split on which the best epoch is chosen; last keeps the last epoch
