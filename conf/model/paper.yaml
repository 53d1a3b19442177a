# The E-TS paper's architecture for the dataset.
_target_: vfl_repro.models.PaperModel
task: ${oc.select:dataset.task,null}  # the dataset whose architecture is built
top: standard  # Real-sim also has deep and dropout
epochs: ${by_protocol:null,10}  # null is 10, or more on small data so that training has 600 steps
batch_size: ${by_protocol:128,32}  # of training
learning_rate: 0.001  # of training
seed: 0  # of the weights and the order of training
select_on: ${by_protocol:validation,test}  # the split on which the best epoch is chosen
pools: ${by_protocol:2,3}  # in FashionMNIST's top
