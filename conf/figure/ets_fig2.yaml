name: ets_fig2
title: E-TS and NES against three defences
about: FashionMNIST, C=2. Both goals, and each defence's strength, are our choice.
base: >-
  study=evasion protocol=authors model=paper dataset=fashion_mnist threat.goal=targeted,untargeted
  threat.beta=0.15 threat.queries=2000 rounds=750 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
quick: rounds=150 batch_size=16 threat.queries=250
reference: rounds=50 batch_size=8 threat.queries=250 measure_arms=false
sweeps:
  - run: defense=none,smoothing,dropout,manifold
    panel: "{threat.goal}"
    series: "{defense}"
    measures: [asr_by_epoch, asr, clean_accuracy]
columns: 2
plots:
  - {measure: asr_by_epoch, kind: curves, xlabel: Round, ylabel: ASR}
  - {measure: clean_accuracy, kind: bars, xlabel: Clean accuracy}
replicates: 10
claims:
  - {text: Smoothing lowers ASR, measure: asr, of: {series: smoothing}, minus: {series: none}, below: 0, each_panel: true}
  - {text: Dropout lowers ASR, measure: asr, of: {series: dropout}, minus: {series: none}, below: 0, each_panel: true}
  - {text: Manifold projection lowers ASR, measure: asr, of: {series: manifold}, minus: {series: none}, below: 0, each_panel: true}
