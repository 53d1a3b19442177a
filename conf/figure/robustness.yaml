name: robustness
title: Every defence against evasion, under two threats
about: >-
  "Bounded" is two clients with β=0.15, which the defences in training are trained for. "Any" is
  one client that sends anything within the server's clip. Robust accuracy is each sample's worst
  case over every arm, under the white-box attack, which follows each defence's own computation,
  and Square. A randomised server has no certificate, and its own noise counts against it. A
  constant answer would score 0.78 on Credit, but 0.5 in the mean over classes.
base: >-
  study=evasion dataset=fashion_mnist,credit,caltech7 model=small seed=range(5) pool=1000
  threat.beta=0.15 threat.queries=500 attack=square bandit=random rounds=1 batch_size=8
  certify=true bracket=0 cross_check=[white_box,square]
redraws: [model.seed, pool_seed, attack_seed]
quick: seed=0 model=small rounds=1 pool=48 resample=false threat.queries=30 dataset.samples=5000
every_sweep:
  series: "{defense}"
  measures: [clean_accuracy, robust_accuracy, balanced_robust_accuracy, certified_accuracy]
sweeps:
  - run: >-
      threat.corrupt=2
      defense=none,smoothing,dropout,reply_noise,manifold,label_only,refuse_repeats,cache_repeats,adversarial_training,certified_training,bounded_vote
    panel: "{dataset}\nbounded"
  - run: >-
      threat.reach=any threat.corrupt=1
      defense=none,smoothing,dropout,reply_noise,manifold,label_only,refuse_repeats,cache_repeats
    panel: "{dataset}\nany"
  - adds: defense=adversarial_training,certified_training defense.reach=bounded defense.corrupt=2
    panel: "{dataset}\nany"
  - run: threat.reach=any threat.corrupt=1 defense=bounded_vote defense.corrupt=2
    panel: "{dataset}\nany"
columns: 6
plots:
  - {measure: clean_accuracy, kind: bars, xlim: [0, 1], xlabel: Clean}
  - {measure: robust_accuracy, kind: bars, xlim: [0, 1], xlabel: Robust}
  - {measure: balanced_robust_accuracy, kind: bars, xlim: [0, 1], xlabel: "Robust,\nclass mean"}
  - {measure: certified_accuracy, kind: bars, xlim: [0, 1], xlabel: Certified}
