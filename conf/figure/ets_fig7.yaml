name: ets_fig7
title: Queries to reach 50% attack success against C
about: >-
  E-TS with β=0.8 and t0=2N. Our choice: untargeted, and the least budget at which half of all
  attacked samples fall. A point at which some run never gets there is marked, and left out of the
  means and the claims. The warm-up's rounds count too, and with many arms it may fill the whole run.
base: >-
  study=evasion protocol=authors model=paper bandit.warmup=null threat.goal=untargeted
  threat.beta=0.8 threat.queries=2000 rounds=750 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
quick: pool=64 rounds=150
reference: pool=32 resample=true rounds=100 threat.queries=500 measure_arms=false
every_sweep: {panel: Corrupted clients C, x: threat.corrupt, measures: [queries_to_half]}
sweeps:
  - {run: "dataset=credit threat.corrupt=range(1,8)", series: Credit}
  - {run: "dataset=real_sim dataset.clients=7 model.top=standard,deep,dropout threat.corrupt=range(1,8)", series: "Real-sim, {model.top}"}
  - {run: "dataset=real_sim threat.corrupt=range(1,11)", series: "Real-sim, 10 clients"}
plots:
  - {measure: queries_to_half, kind: curves, xlabel: "{panel}", ylabel: Queries, log_y: true}
replicates: 10
claims:
  - {text: Credit needs fewer queries as C grows, measure: queries_to_half, statistic: slope, of: {series: Credit}, below: 0}
  - {text: Real-sim needs fewer queries as C grows, measure: queries_to_half, statistic: slope, of: {series: "Real-sim, standard"}, below: 0}
  - {text: Credit needs fewer than Real-sim, measure: queries_to_half, of: {series: Credit}, minus: {series: "Real-sim, standard"}, below: 0}
  - {text: The deep top needs fewer than the standard, measure: queries_to_half, of: {series: "Real-sim, deep"}, minus: {series: "Real-sim, standard"}, below: 0}
  - {text: The dropout top needs more than the deep, measure: queries_to_half, of: {series: "Real-sim, dropout"}, minus: {series: "Real-sim, deep"}, above: 0}
  - {text: 10 clients need more than 7, measure: queries_to_half, of: {series: "Real-sim, 10 clients"}, minus: {series: "Real-sim, standard"}, above: 0}
