# A light federation of MLPs, for any dataset.
_target_: vfl_repro.models.SmallModel
width: ${of_defense:embedding,32}  # of each client's embedding
epochs: ${by_protocol:null,10}  # null is 10, or more on small data so that training has 600 steps
batch_size: ${by_protocol:128,32}  # of training
learning_rate: 0.001  # of training
weight_decay: null  # null is 0.02 on a table of under 1,000 training rows if epochs is null, and otherwise 0
seed: 0  # of the weights and the order of training
select_on: ${by_protocol:validation,test}  # the split on which the best epoch is chosen
