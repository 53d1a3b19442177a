name: ets_fig6
title: Arms played, and the competitive set
about: >-
  FashionMNIST, targeted, C=2, β=0.15, t0=80. Arms are those of seed 0; arm 5 is clients 1 and 7.
  "Settled" is our reading: one arm has 90% of the rounds after round 140. Which pair is played,
  and whether one arm is left, are judged as shares of the runs.
base: >-
  study=evasion protocol=authors model=paper dataset=fashion_mnist threat.goal=targeted
  threat.beta=0.15 threat.queries=2000 rounds=750 seed=range(10)
redraws: [model.seed, pool_seed, attack_seed]
quick: seed=range(10) rounds=750 pool=256 threat.queries=2000
every_sweep: {panel: "{bandit}", series: "{bandit}"}
sweeps:
  - {run: bandit=ets, measures: [arm_by_round, late_share_of_favourite, late_share_of_1_and_7, competitive_by_round, first_round_with_one_arm]}
  - {run: bandit=ts, measures: [arm_by_round, late_share_of_favourite]}
plots:
  - {measure: arm_by_round, kind: points, xlabel: Round, ylabel: Arm}
  - {measure: competitive_by_round, kind: curves, xlabel: Round, ylabel: Competitive arms}
replicates: 10
claims:
  - {text: E-TS has settled by round 140, measure: late_share_of_favourite, of: {series: E-TS}, above: 0.9}
  - {text: It settles on clients 1 and 7, measure: late_share_of_1_and_7, statistic: share, where: {above: 0.5}, of: {series: E-TS}, above: 0.5}
  - {text: TS still explores after round 140, measure: late_share_of_favourite, of: {series: TS}, below: 0.9}
  - {text: One arm is left within the first 40 rounds, measure: first_round_with_one_arm, statistic: share, where: {below: 41}, of: {series: E-TS}, above: 0.5}
