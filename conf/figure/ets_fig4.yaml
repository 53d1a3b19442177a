name: ets_fig4
title: Larger federations
about: >-
  FashionMNIST in runs of pixels, with N=120 to 3,276 arms. Our choice: untargeted, β=0.15, a warm-up
  of 2N rounds, and 4N rounds in all. Only the largest federation's are ever cut short. The verdicts
  average over all rounds, the warm-up included.
base: >-
  study=evasion protocol=authors model=paper dataset=fashion_mnist dataset.layout=pixels
  threat.goal=untargeted threat.beta=0.15 threat.queries=2000 seed=range(10) bandit=ets,ts
  dataset.warmup=null
redraws: [model.seed, pool_seed, attack_seed]
quick: pool=32 batch_size=32 threat.queries=127
reference: pool=32 batch_size=32 threat.queries=127 dataset.samples=14000 model.epochs=3 measure_arms=false
every_sweep:
  panel: "{dataset.clients} clients, C={threat.corrupt}"
  series: "{bandit}"
  measures: [asr_by_twentieth, asr]
sweeps:
  - {run: dataset.clients=16 threat.corrupt=2 rounds=480, quick: rounds=480}
  - {run: dataset.clients=16 threat.corrupt=3 rounds=2240, quick: rounds=2240}
  - {run: dataset.clients=28 threat.corrupt=2 rounds=1512, quick: rounds=1512}
  - {run: dataset.clients=28 threat.corrupt=3 rounds=13104, quick: rounds=8190, reference: rounds=8190}
columns: 2
plots:
  - {measure: asr_by_twentieth, kind: curves, xlabel: Round, ylabel: ASR, compare: [E-TS, TS]}
replicates: 10
claims:
  - {text: E-TS still beats TS, measure: asr, of: {series: E-TS}, minus: {series: TS}, above: 0, each_panel: true}
