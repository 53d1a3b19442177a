# Backdoor: a model without each client, and an answer only if all agree.
_target_: vfl_repro.backdoor.Unanimity
width: 128  # of the hidden layer in each model's top
length: 1.0  # times the model's epochs, unless model.epochs is set
batch_size: 256  # rows in a round
learning_rate: 0.01  # at the start; it falls to 0
