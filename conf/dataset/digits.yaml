# scikit-learn's 1,797 digits of 8×8 pixels. Needs no download.
_target_: vfl_repro.data.Digits
clients: 8  # how many share each image
layout: columns  # each client holds a strip of columns or rows, or a run of pixels
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
