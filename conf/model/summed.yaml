# Each client sends logits, and the server only adds them up.
_target_: vfl_repro.inference.SummedModel
width: 32  # of each client's hidden layer
epochs: null  # null is 10, or more on small data so that training has 600 steps
batch_size: 128  # rows in a step of training
learning_rate: 0.001  # Adam's
seed: 0  # draws the weights and the batches
select_on: validation  # the split on which the best epoch is chosen; last keeps the last epoch
