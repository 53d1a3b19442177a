# Your trained model: see docs/own-model.md.
_target_: vfl_repro.models.OwnModel
network:  # a module with `bottoms` and `top`; add its arguments as +model.network.NAME=VALUE
  _target_: vfl_repro.models.exported.as_exported  # serves for an export of a built-in model
weights: ???  # its safetensors file, or the folder of an export
outputs: logits  # what the top returns: logits or probabilities
join: concat  # what the top takes: the embeddings side by side, their sum or their mean. With the last two the network needs no top
