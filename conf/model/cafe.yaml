# Leakage: the CAFE paper's networks.
_target_: vfl_repro.models.cafe.Cafe
channels: [64, 128]  # of the 5×5 convolutions
vertical_widths: [256, 64]  # of each worker's linear layers, before one unit per class
horizontal_widths: [512, 256]  # of the shared model's linear layers
final_relu: ${by_protocol:false,true}  # after each vertical worker's last layer
