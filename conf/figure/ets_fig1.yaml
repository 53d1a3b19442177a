name: ets_fig1
title: Attack success rate by round
about: >-
  Means of 25 rounds. The paper gives C=2, β=0.15 and Q=2000 for targeted FashionMNIST; using them
  elsewhere, and clients 1 and 2 as the fixed arm, is our choice. A task of two classes has one panel.
  For the verdicts, a bandit is near the best arm once its last 25 arms close 90% of the gap to it from the average arm.
  Without a pool, each arm's ASR is the one that the run saw.
base: >-
  study=evasion protocol=authors model=paper bandit=ets,ts,random,fixed threat.beta=0.15
  threat.queries=2000 rounds=750 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
every_sweep: {series: "{bandit}", measures: [asr_by_epoch, asr, round_near_best]}
sweeps:
  - {run: "dataset=fashion_mnist threat.goal=targeted,untargeted", panel: "{dataset}, {threat.goal}"}
  - {run: "dataset=cifar10,caltech7 threat.goal=targeted,untargeted", panel: "{dataset}, {threat.goal}"}
  - {run: "dataset=credit,real_sim,imdb threat.goal=untargeted", panel: "{dataset}"}
plots:
  - {measure: asr_by_epoch, kind: curves, xlabel: Round, ylabel: ASR, compare: [E-TS, TS]}
replicates: 10
claims:
  - {text: E-TS nears the best arm sooner than TS, measure: round_near_best, statistic: sooner, of: {series: E-TS}, minus: {series: TS}, above: 0.5, each_panel: true}
  - {text: E-TS has a higher ASR than TS, measure: asr, of: {series: E-TS}, minus: {series: TS}, above: 0, each_panel: true}
  - {text: E-TS beats random, measure: asr, of: {series: E-TS}, minus: {series: random}, above: 0, each_panel: true}
  - {text: TS beats random, measure: asr, of: {series: TS}, minus: {series: random}, above: 0, each_panel: true}
