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
  epochs: 2
  batch_size: 128
  learning_rate: 0.001
  seed: 0
  select_on: validation
label_attack:
  norm:
    _target_: vfl_repro.inference.Norm
    epoch: 1
  direction:
    _target_: vfl_repro.inference.Direction
    epoch: 1
feature_attack:
  decoder:
    _target_: vfl_repro.inference.Decoder
    steps: 2000
    width: 256
  inversion:
    _target_: vfl_repro.inference.Inversion
    steps: 600
    smoothness: 3.0
  unsplit:
    _target_: vfl_repro.inference.UnSplit
    turns: 20
    steps: 15
    smoothness: 0.1
defense:
  _target_: vfl_repro.inference.MaxNorm
study: inference
secret: labels
party: 1
known_rows: null
scored_rows: 2000
logger:
  _target_: vfl_repro.records.tracking.Tracker
