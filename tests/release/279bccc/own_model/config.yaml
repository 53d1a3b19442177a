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
  _target_: vfl_repro.models.OwnModel
  network:
    _target_: vfl_repro.models.exported.as_exported
  weights: evasion
  outputs: logits
bandit:
  _target_: vfl_repro.bandits.EmpiricalMaxTS
  warmup: 80
  posterior: variance
  scale: 1.0
  maximum: real
  competitive: paper
attack:
  _target_: vfl_repro.evasion.Square
  share: 0.1
defense: {}
protocol: strict
study: evasion
threat:
  goal: untargeted
  corrupt: 1
  reach: any
  trusted:
  - 1
  clip: true
  share: 1.0
  beta: 0.3
  queries: 20
  target: null
  repeats: 1
  one_target: false
  range: sample
  bound_on: rows
  clamp: false
  success: any_row
asr_over: attacked
rounds: 3
batch_size: 32
split: test
pool: 12
resample: false
pool_seed: 0
attack_seed: 0
measure_arms: null
certify: true
cross_check: []
bracket: 0
export: null
evidence: null
regression: false
store: true
fast: true
chunk: null
logger:
  _target_: vfl_repro.records.tracking.Tracker
