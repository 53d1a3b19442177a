# Linnaeus 5: 8,000 colour images, 5 classes. Unpack it from https://chaladze.com/l5/.
_target_: vfl_repro.data.Linnaeus5
path: null  # the folder with train/ and test/
root: ${data_root}  # searched when no path is given
size: 32  # crop and resize to this many pixels a side; null keeps the files' size
clients: 8  # how many share each image
layout: rows  # each client holds a strip of columns or rows, or a run of pixels
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
