name: backdoor_defenses
title: Backdoor success against accuracy, for every defence
about: >-
  The middle one of seven parties alters 1% of the training rows, to send FashionMNIST to the class
  Pullover. Success is that of the best of four attacks at their best strength, one of them
  optimised against the defence. The control is the same on an honest twin. Under a defence against
  inference (*) the party is told the class's rows, since hiding them only moves the question.
  A row that unanimity leaves unanswered counts as wrong.
base: study=backdoor dataset=fashion_mnist party=4 target=2 seed=range(3)
redraws: [model.seed]
quick: dataset.samples=14000 seed=0
reference: dataset.samples=14000 seed=0
every_sweep:
  panel: "{dataset}"
  series: "{defense}"
  measures: [backdoor_success, clean_accuracy, control_success, trigger_success, certified_accuracy]
sweeps:
  - run: defense=none,outlier_filter,vflip,separate_vote
  - run: defense=unanimity,bounded_vote,adversarial_training,certified_training,smoothing,dropout,reply_noise,manifold
  - run: >-
      known_rows=null
      defense=no_gradients,isotropic_noise,max_norm,label_dp,embedding_noise,narrow,client_votes,bottleneck,distance_correlation,pruning,quantization
    series: "{defense}*"
columns: 2
plots:
  - {measure: backdoor_success, with: [clean_accuracy], kind: trade_off, xlabel: Accuracy, ylabel: Backdoor success}
  - {measure: backdoor_success, kind: bars, xlim: [0, 1], xlabel: Backdoor success}
  - {measure: clean_accuracy, kind: bars, xlim: [0, 1], xlabel: Accuracy}
  - {measure: control_success, kind: bars, xlim: [0, 1], xlabel: Success without poisoning}
