study: leakage
images: 8
batch_size: 4
rounds: null
labels_given: false
learning_rate: 0.0
optimizer: sgd
peer: false
seed: 0
batch_statistics: true
inversion:
  _target_: vfl_repro.leakage.inversions.solve.method.Solve
  steps: 5
defense:
  _target_: vfl_repro.leakage.defenses.Pruning
  share: 0.5
