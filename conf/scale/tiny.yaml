# Seconds for a figure, on the embedded digits. It checks the machinery and tests no claim.
defaults:
  - quick
  - _self_

name: tiny
last:
  evasion: dataset=digits model=small model.epochs=2 seed=0,1 rounds=30 pool=16 threat.queries=22
  simulation: seed=0,1 rounds=100
  leakage: dataset=digits images=8 batch_size=4 rounds=4 seed=0
  inference: dataset.samples=500 model.epochs=2 seed=0  # of Credit, since it needs two classes
  backdoor: dataset=digits party=4 model.epochs=2 steps=2 seed=0
