# CIFAR-100: 60,000 colour images of 32×32 pixels, 100 classes.
_target_: vfl_repro.data.Cifar100
path: null  # the binary version's archive or folder, or an .npz; null finds or downloads it
root: ${data_root}  # searched when no path is given
clients: 8  # how many share each image
layout: rows  # each client holds a strip of columns or rows, or a run of pixels
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
