# Your trained model: see docs/own-model.md.
_target_: vfl_repro.models.OwnModel
network:
  _target_: ???  # a module with `bottoms` and `top`; add its arguments as +model.network.NAME=VALUE
weights: ???  # its safetensors file
outputs: logits  # or probabilities
