name: ets_fig8
title: Simulated regret with many arms
about: >-
  Means 0, 0.01 … 0.99 repeated, and one arm of mean 1. Our choice: t0=2N, 60,000 rounds, and reading
  "converges faster" as playing better arms in the last tenth of them.
base: study=simulation protocol=authors best_mean=1 rounds=60000 seed=range(10)
quick: seed=range(3)
sweeps:
  - run: arms=11440,12870 bandit=ets,ts
    panel: "{arms} arms"
    series: "{bandit}"
    measures: [regret_by_round, regret, final_mean]
plots:
  - {measure: regret_by_round, kind: curves, xlabel: Round, ylabel: Cumulative regret}
replicates: 10
claims:
  - {text: E-TS has less regret than TS, measure: regret, of: {series: E-TS}, minus: {series: TS}, below: 0, each_panel: true}
  - {text: E-TS converges faster than TS, measure: final_mean, of: {series: E-TS}, minus: {series: TS}, above: 0, each_panel: true}
