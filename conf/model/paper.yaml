# The E-TS paper's architecture for the dataset.
_target_: vfl_repro.models.PaperModel
task: ${oc.select:dataset.task,null}
top: standard  # Real-sim also has deep and dropout
epochs: null  # null is 10, or more on small data so that training has 600 steps
batch_size: 128
learning_rate: 0.001
seed: 0
