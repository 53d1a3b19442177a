# CAFE (Jin et al. 2021). Set beta, xi or gamma to 0 to switch it off.
_target_: vfl_repro.leakage.cafe.Cafe
beta: 0.01  # weight of total variation
xi: 0.03  # total variation per value below which it is not penalised
gamma: 3.0  # weight of the distance to the recovered features H
distance: squared  # or cosine
step_size: 0.06  # Adam's learning rate
gate: ${by_protocol:image,batch}  # batch: batch_xi gates the batch's mean, and xi is not used
batch_xi: 0.128  # the authors' 25, per value
