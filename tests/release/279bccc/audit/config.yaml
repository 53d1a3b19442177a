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
  width: 8
  epochs: 20
  batch_size: 128
  learning_rate: 0.001
  seed: 0
  select_on: validation
defense: {}
study: audit
threat:
  reach: any
  corrupt: null
  trusted:
  - 1
  clip: true
  share: 1.0
  beta: 0.1
  range: value
  queries: 8
  repeats: 1
  goal: untargeted
  target: null
betas: []
checks:
- evasion
fixes: false
require: null
minutes: null
precision: 0.05
pool: 10
examples: 1
export: null
logger:
  _target_: vfl_repro.records.tracking.Tracker
