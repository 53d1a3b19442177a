name: ets_fig9
title: Simulated regret against the warm-up t0
about: E-TS on N arms with means 0, 0.01 … 0.99. Our choice is 50N rounds, and that 500 arms repeat the means.
base: study=simulation protocol=authors bandit=ets seed=range(10)
quick: seed=range(3)
every_sweep: {panel: "N={arms}", measures: [regret_by_round, regret, final_mean]}
sweeps:
  - {run: arms=100 rounds=5000 bandit.warmup=150, series: t0=1.5N}
  - {run: arms=100 rounds=5000 bandit.warmup=200, series: t0=2N}
  - {run: arms=100 rounds=5000 bandit.warmup=300, series: t0=3N or 4N}
  - {run: arms=100 rounds=5000 bandit.warmup=500, series: t0=5N}
  - {run: arms=100 rounds=5000 bandit.warmup=800, series: t0=8N}
  - {run: arms=500 rounds=25000 bandit.warmup=750, series: t0=1.5N}
  - {run: arms=500 rounds=25000 bandit.warmup=1000, series: t0=2N}
  - {run: arms=500 rounds=25000 bandit.warmup=2000, series: t0=3N or 4N}
  - {run: arms=500 rounds=25000 bandit.warmup=2500, series: t0=5N}
  - {run: arms=500 rounds=25000 bandit.warmup=4000, series: t0=8N}
plots:
  - {measure: regret_by_round, kind: curves, xlabel: Round, ylabel: Cumulative regret, compare: null}
replicates: 10
claims:
  - {text: t0=2N is faster than 1.5N, measure: regret, of: {series: t0=2N}, minus: {series: t0=1.5N}, below: 0, each_panel: true}
  - {text: t0=2N is faster than 5N, measure: regret, of: {series: t0=2N}, minus: {series: t0=5N}, below: 0, each_panel: true}
  - {text: t0=2N is steadier than 1.5N, measure: regret, statistic: spread, of: {series: t0=2N}, minus: {series: t0=1.5N}, below: 0, each_panel: true}
  - {text: t0=1.5N ends on a worse arm, measure: final_mean, of: {series: t0=1.5N}, minus: {series: t0=2N}, below: 0, each_panel: true}
  - {text: t0 above 5N is slowest, measure: regret, of: {series: t0=8N}, minus: {series: t0=5N}, above: 0, each_panel: true}
