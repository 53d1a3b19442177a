# Evasion, audit: a head for each client, whose softmax outputs are added up.
_target_: vfl_repro.evasion.BoundedVote
width: 128  # of a head's hidden layers
depth: 1  # their number
sharpness: 2.0  # the factor on a lead in the loss
clean: 1.5  # the weight of the plain sum's loss
alone: 0.1  # the weight of each head's own loss
corrupt: null  # the clients to withstand; null is threat.corrupt
length: 2.5  # times the model's epochs, unless model.epochs is set
batch_size: 256  # of training
learning_rate: 0.01  # at the start; it falls to 0
embedding: 96  # the default of model.width, since each client now decides from its own embedding
