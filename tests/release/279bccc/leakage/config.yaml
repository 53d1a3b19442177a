seed: 0
device: auto
threads: null
plots: false
data_root: null
dataset:
  _target_: vfl_repro.data.Table
  path: table.csv
  label: y
  header: true
  id: null
  clients: 2
  columns: null
  drop: []
  categorical: []
  scale: true
  decimal: null
  encoding: null
  sheet: null
  samples: null
  split_seed: 0
  batch_size: 32
  warmup: 80
  task: null
model:
  _target_: vfl_repro.models.SmallModel
  width: 32
  epochs: null
  batch_size: 128
  learning_rate: 0.001
  seed: 0
  select_on: validation
federation:
  _target_: vfl_repro.leakage.layouts.Vertical
  workers: 4
inversion:
  _target_: vfl_repro.leakage.inversions.rows.tableak.TabLeak
  steps: 5
  restarts: 8
  step_size: 0.2
  signed: true
defense:
  _target_: vfl_repro.leakage.privacy.clipping.SampleClipping
  clip: 1.0
  sigma: 1.0
  delta: 1.0e-05
protocol: strict
study: leakage
images: 8
batch_size: 4
rounds: null
labels_given: false
learning_rate: 0.0
optimizer: sgd
trained_rounds: 0
accuracy_rounds: 0
batch_statistics: false
peer: false
logger:
  _target_: vfl_repro.records.tracking.Tracker
