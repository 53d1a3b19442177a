# Your own sparse data in the LIBSVM format.
_target_: vfl_repro.data.Libsvm
path: null  # the LIBSVM file
clients: 4  # each holds a run of consecutive features
scale: true  # false keeps the numbers as they are in the file
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
