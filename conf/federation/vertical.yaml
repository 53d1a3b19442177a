# Each worker holds one tile of every image, and has its own bottom model.
_target_: vfl_repro.leakage.layouts.Vertical
workers: 4  # how many share each image
