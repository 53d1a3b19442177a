name: ets_theory
title: E-TS against a tuned TS, and how its regret grows
about: >-
  Our own questions, on 100 simulated arms. Widths were tuned on other seeds. Logarithmic growth
  adds as much regret in the last half as in the quarter before, and we allow 20% more.
base: study=simulation seed=range(20)
quick: seed=range(5)
reference: seed=range(10)
every_sweep: {measures: [regret_by_round, regret, regret_growth]}
sweeps:
  - {run: bandit=ets bandit.scale=0.3 bandit.warmup=150 rounds=5000, panel: Tuned widths, series: E-TS}
  - {run: bandit=ts bandit.scale=0.2 rounds=5000, panel: Tuned widths, series: TS}
  - {run: "bandit=ets,ts rounds=80000", panel: "The paper's width", series: "{bandit}"}
plots:
  - {measure: regret_by_round, kind: curves, xlabel: Round, ylabel: Cumulative regret, compare: null}
replicates: 10
claims:
  - {text: E-TS keeps its lead over a tuned TS, measure: regret, of: {panel: Tuned widths, series: E-TS}, minus: {panel: Tuned widths, series: TS}, below: 0}
  - {text: The regret of E-TS grows like log T, measure: regret_growth, of: {panel: "The paper's width", series: E-TS}, below: 1.2, published: (N−D)·O(1) + D·O(log T)}
