name: ets_fig3
title: Attack success rate against C, t0, Q and β
about: E-TS on FashionMNIST, in the last tenth of the rounds. The values on each axis are our choice.
base: >-
  study=evasion protocol=authors model=paper dataset=fashion_mnist threat.goal=targeted,untargeted
  threat.beta=0.15 threat.queries=2000 rounds=750 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
reference: threat.goal=targeted rounds=200 pool=32 threat.queries=500 measure_arms=false
every_sweep: {series: "{threat.goal}", measures: [final_asr]}
sweeps:
  - {run: "threat.corrupt=1,2,3,4", reference: "threat.corrupt=1,2,3", x: threat.corrupt, panel: Corrupted clients C}
  - {run: "bandit.warmup=21,42,80,160", reference: "bandit.warmup=21,80,160", x: bandit.warmup, panel: Warm-up t0}
  - {run: "threat.queries=100,500,1000,2000", quick: "threat.queries=100,250,500,2000", reference: "threat.queries=100,250,500", x: threat.queries, panel: Query budget Q}
  - {run: "threat.beta=0.05,0.15,0.3,0.5", reference: "threat.beta=0.05,0.15,0.3", x: threat.beta, panel: Bound β}
columns: 2
plots:
  - {measure: final_asr, kind: curves, xlabel: "{panel}", ylabel: ASR, compare: x}
replicates: 10
claims:
  - {text: ASR grows with C, measure: final_asr, statistic: slope, of: {panel: Corrupted clients C}, above: 0}
  - {text: ASR grows with Q, measure: final_asr, statistic: slope, of: {panel: Query budget Q}, above: 0}
  - {text: ASR grows with β, measure: final_asr, statistic: slope, of: {panel: Bound β}, above: 0}
