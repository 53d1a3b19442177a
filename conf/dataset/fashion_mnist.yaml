# FashionMNIST: 70,000 grey images of 28×28 pixels, 10 classes.
_target_: vfl_repro.data.FashionMnist
path: null  # the folder with the four IDX files; null finds or downloads it
root: ${data_root}  # searched when no path is given
clients: 7  # how many share each image
layout: columns  # each client holds a strip of columns or rows, or a run of pixels
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 128  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: fashion_mnist  # the architecture of model=paper
