name: ets_fig5
title: Attack success rate against C on the other datasets
about: E-TS, in the last tenth of the rounds. Untargeted, β=0.15 and the values of C are our choice.
base: >-
  study=evasion protocol=authors model=paper dataset=credit,real_sim,cifar10,caltech7,imdb
  threat.goal=untargeted threat.beta=0.15 threat.queries=2000 rounds=750 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
sweeps:
  - {run: "threat.corrupt=1,2,3", x: threat.corrupt, panel: "{dataset}", series: E-TS, measures: [final_asr]}
plots:
  - {measure: final_asr, kind: curves, xlabel: Corrupted clients C, ylabel: ASR, compare: x}
replicates: 10
claims:
  - {text: ASR grows with C, measure: final_asr, statistic: slope, above: 0, each_panel: true}
