# Your own MATLAB file: a cell array of views and a vector of labels.
_target_: vfl_repro.data.Multiview
path: null  # the MATLAB file
clients: null  # null gives each view a client; a number shares the features evenly
names: null  # a name for each view, for the report
scale: true  # false keeps the numbers as they are in the file
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
