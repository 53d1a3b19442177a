# Backdoor, audit: each client trains alone and casts one vote, with a proof against a cheat.
_target_: vfl_repro.backdoor.SeparateVote
width: 128  # of a head's hidden layer
length: 1.0  # times the model's epochs, unless model.epochs is set
batch_size: 256  # rows in a round
learning_rate: 0.01  # at the start; it falls to 0
temperature: 0.5  # divides each head's logits after the training
embedding: 96  # the default of model.width, since each client now decides from its own embedding
