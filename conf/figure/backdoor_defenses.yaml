name: backdoor_defenses
title: Backdoor success against accuracy, for every defence
about: >-
  The middle one of seven parties alters 1% of the training rows, to send FashionMNIST to the class
  Pullover. Success is that of the best of four attacks at their best strength, one of them
  optimised against the defence. The control is the same on an honest twin. Under a defence against
  inference (*) the party is told the class's rows, since hiding them only moves the question.
  A row that unanimity leaves unanswered counts as wrong. Only the separate vote and unanimity
  have a proof: for the others, a better attack may get further.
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
  - {run: known_rows=null defense=no_gradients, series: No gradients*}
  - {run: known_rows=null defense=isotropic_noise, series: Isotropic noise*}
  - {run: known_rows=null defense=max_norm, series: Max-norm*}
  # Its best epoch comes before the poisoning, which would show nothing.
  - {run: known_rows=null defense=label_dp model.select_on=last, series: "Label DP*, last epoch"}
  - {run: known_rows=null defense=embedding_noise, series: Embedding noise*}
  - {run: known_rows=null defense=narrow, series: Narrow*}
  - {run: known_rows=null defense=client_votes, series: Client votes*}
  - {run: known_rows=null defense=bottleneck, series: Bottleneck*}
  - {run: known_rows=null defense=distance_correlation, series: Distance correlation*}
  - {run: known_rows=null defense=pruning, series: Pruning*}
  - {run: known_rows=null defense=quantization, series: Quantisation*}
columns: 2
plots:
  - {measure: backdoor_success, with: [clean_accuracy], kind: trade_off, xlabel: Accuracy, ylabel: Backdoor success}
  - {measure: clean_accuracy, kind: bars, xlim: [0, 1], xlabel: Accuracy}
  - {measure: backdoor_success, kind: bars, xlim: [0, 1], xlabel: Backdoor success}
  - {measure: control_success, kind: bars, xlim: [0, 1], xlabel: Success without poisoning}
