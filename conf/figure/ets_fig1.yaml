name: ets_fig1
title: Attack success rate by round
about: >-
  Means of 25 rounds, with 95% intervals over seeds. The paper gives C=2, β=0.15 and Q=2000 for
  targeted FashionMNIST; using them elsewhere, and clients 1 and 2 as the fixed arm, is our choice.
  With two classes the two goals are the same.
base: >-
  study=evasion model=paper dataset=credit,real_sim,fashion_mnist,cifar10,caltech7,imdb
  threat.goal=targeted,untargeted threat.beta=0.15 threat.queries=2000 rounds=750 seed=range(10)
sweeps:
  - run: bandit=ets,ts,random,fixed
    panel: "{dataset}, {threat.goal}"
    series: "{bandit}"
    measures: [asr_by_epoch, asr]
columns: 4
plots:
  - {measure: asr_by_epoch, kind: curves, xlabel: Round, ylabel: ASR}
claims:
  - {text: E-TS nears the best arm sooner than TS, measure: asr, of: {series: E-TS}, minus: {series: TS}, above: 0, each_panel: true}
  - {text: E-TS beats random, measure: asr, of: {series: E-TS}, minus: {series: random}, above: 0, each_panel: true}
  - {text: TS beats random, measure: asr, of: {series: TS}, minus: {series: random}, above: 0, each_panel: true}
