# Caltech-7: 1,474 images as six views of features, 7 classes.
_target_: vfl_repro.data.Caltech7
path: null  # the MATLAB file; null finds or downloads it
root: ${data_root}  # searched when no path is given
clients: 6  # one view each; any other number shares the features evenly
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 16  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: caltech7  # the architecture of model=paper
