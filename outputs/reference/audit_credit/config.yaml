seed: 0
device: auto
threads: null
plots: true
data_root: .
config_version: 2
dataset:
  _target_: vfl_repro.data.Credit
  path: null
  root: .
  clients: null
  columns: null
  schema: null
  samples: null
  split_seed: 0
  batch_size: 32
  warmup: 50
  task: credit
model:
  _target_: vfl_repro.models.SmallModel
  width: 32
  epochs: null
  batch_size: 128
  learning_rate: 0.001
  seed: 0
  select_on: validation
defense: {}
study: audit
threat:
  reach: any
  corrupt: null
  trusted: null
  clip: null
  share: 1.0
  beta: 0.1
  range: value
  queries: 300
  repeats: 1
  goal: untargeted
  target: null
betas:
- 0.01
- 0.03
- 0.3
checks:
- evasion
- labels
- features
- gradients
fixes: true
require: null
minutes: null
precision: 0.05
pool: 2000
examples: 0
examples_on_page: false
export: null
logger:
  _target_: vfl_repro.records.tracking.Tracker
