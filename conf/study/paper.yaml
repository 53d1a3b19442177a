# @package _global_
# Runs and draws the papers' figures, and judges their claims.
defaults:
  - /figure: all
  - /scale: quick
  - _self_

study: paper
jobs: outputs/paper_jobs  # the figures' runs; finished ones are reused
overrides: ""  # added to every job, in quotes: "'pool=256 seed=range(5)'"
launcher: ""  # Hydra's launcher settings: "'hydra/launcher=joblib hydra.launcher.n_jobs=4'"
dry_run: false  # list the jobs and estimate their time
redraw: null  # draw from the numbers in this folder, such as outputs/reference, and run nothing
