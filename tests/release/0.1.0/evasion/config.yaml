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
  _target_: vfl_repro.models.SmallModel
  width: 2
  epochs: 8
  batch_size: 128
  learning_rate: 0.001
  seed: 0
bandit:
  _target_: vfl_repro.bandits.EmpiricalMaxTS
  warmup: 80
  posterior: variance
  scale: 1.0
attack:
  _target_: vfl_repro.evasion.Nes
  population: 20
  sigma: 0.1
  step: 0.25
  momentum: 0.0
  update: sign
  loss: margin
defense: {}
study: evasion
threat:
  goal: untargeted
  corrupt: 2
  beta: 0.3
  queries: 45
  target: null
  repeats: 1
rounds: 4
batch_size: 32
split: test
pool: 48
resample: false
pool_seed: 0
attack_seed: 0
measure_arms: null
regression: false
store: true
fast: true
chunk: null
logger:
  _target_: vfl_repro.records.tracking.Tracker
