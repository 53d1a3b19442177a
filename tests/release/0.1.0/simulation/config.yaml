seed: 0
device: auto
threads: null
plots: false
data_root: null
bandit:
  _target_: vfl_repro.bandits.EmpiricalMaxTS
  warmup: 10
  posterior: variance
  scale: 1.0
study: simulation
rounds: 30
arms: 5
clients: null
corrupt: null
levels: 100
best_mean: null
variance: 0.1
means_seed: 0
logger:
  _target_: vfl_repro.records.tracking.Tracker
