# Real-sim: 72,309 articles as 20,958 sparse features, 2 classes.
_target_: vfl_repro.data.RealSim
path: null  # the LIBSVM file; null finds or downloads it
root: ${data_root}  # searched when no path is given
clients: 10  # each holds a run of consecutive features
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 512  # test samples a round
warmup: 50  # rounds of plain Thompson sampling before E-TS prunes
task: real_sim  # the architecture of model=paper
