# Your architecture, trained here from fresh weights: see docs/inference.md.
_target_: vfl_repro.inference.OwnArchitecture
network:
  _target_: ???  # a module with `bottoms` and `top`; add its arguments as +model.network.NAME=VALUE
outputs: logits  # or probabilities
epochs: null  # null is 10, or more on small data so that training has 600 steps
batch_size: 128
learning_rate: 0.001
seed: 0
