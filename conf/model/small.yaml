# A light federation of MLPs, for any dataset.
_target_: vfl_repro.models.SmallModel
width: 32  # of each client's embedding
epochs: null  # null is 10, or more on small data so that training has 600 steps
batch_size: 128
learning_rate: 0.001
seed: 0
