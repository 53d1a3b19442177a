name: ets_fig6
title: Arms played, and the competitive set
about: >-
  FashionMNIST, targeted, C=2, β=0.15, t0=80. Arms are those of seed 0; arm 5 is clients 1 and 7.
  "Settled" is our reading: one arm has 90% of the rounds after round 140.
base: >-
  study=evasion model=paper dataset=fashion_mnist threat.goal=targeted threat.beta=0.15
  threat.queries=2000 rounds=750 seed=range(10)
quick: seed=range(10) rounds=750 pool=256 threat.queries=2000
every_sweep: {panel: "{bandit}", series: "{bandit}"}
sweeps:
  - {run: bandit=ets, measures: [arm_by_round, late_share_of_favourite, late_share_of_1_and_7, competitive_by_round, rounds_to_one_arm]}
  - {run: bandit=ts, measures: [arm_by_round, late_share_of_favourite]}
plots:
  - {measure: arm_by_round, kind: points, xlabel: Round, ylabel: Arm}
  - {measure: competitive_by_round, kind: curves, xlabel: Round, ylabel: Arms in the competitive set}
claims:
  - {text: E-TS has settled by round 140, measure: late_share_of_favourite, of: {series: E-TS}, above: 0.9}
  - {text: It settles on clients 1 and 7, measure: late_share_of_1_and_7, of: {series: E-TS}, above: 0.5}
  - {text: TS still explores after round 140, measure: late_share_of_favourite, of: {series: TS}, below: 0.9}
  - {text: One arm is left within 40 rounds of t0, measure: rounds_to_one_arm, of: {series: E-TS}, below: 40.5, published: 40 rounds}
