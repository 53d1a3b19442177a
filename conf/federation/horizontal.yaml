# Each worker holds its own images. They share one model, and the server sees their mean gradient.
_target_: vfl_repro.leakage.layouts.Horizontal
workers: 4  # how many share the images
