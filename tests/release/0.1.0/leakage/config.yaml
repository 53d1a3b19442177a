seed: 0
device: auto
threads: null
plots: false
data_root: null
dataset:
  _target_: vfl_repro.data.Digits
  clients: 8
  layout: columns
  samples: null
  split_seed: 0
  batch_size: 32
  warmup: 80
  task: null
model:
  _target_: vfl_repro.models.cafe.Cafe
  channels:
  - 4
  - 4
  vertical_widths:
  - 8
  - 4
  horizontal_widths:
  - 8
  - 4
federation:
  _target_: vfl_repro.leakage.layouts.Vertical
  workers: 4
inversion:
  _target_: vfl_repro.leakage.cafe.Cafe
  beta: 0.01
  xi: 0.03
  gamma: 3.0
  distance: squared
  step_size: 0.06
defense:
  _target_: vfl_repro.leakage.defenses.ClippedNoise
  clip: 3.0
  sigma: 0.001
study: leakage
images: 8
batch_size: 4
rounds: 6
labels_given: false
learning_rate: 0.0
optimizer: sgd
trained_rounds: 3
accuracy_rounds: 0
logger:
  _target_: vfl_repro.records.tracking.Tracker
