# Your own images, as <class>/*.png or {train,test}/<class>/*.png.
_target_: vfl_repro.data.ImageFolder
path: null  # a folder, or a zip or tar of one
size: null  # crop and resize to this many pixels a side
clients: 4  # how many share each image
layout: columns  # each client holds a strip of columns or rows, or a run of pixels
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 32  # test samples a round
warmup: 80  # rounds of plain Thompson sampling before E-TS prunes
task: null  # the paper has no architecture for this dataset
