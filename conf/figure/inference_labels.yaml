name: inference_labels
title: Label leak against utility on Credit
about: The curious client holds the first 12 of 23 columns. Each line is one defence over its strengths, and rings mark the best trade-offs. A black stalk rises to what a reader that is taught half the labels gets, where the attacks fall short of it.
base: study=inference secret=labels dataset=credit dataset.clients=2 model.epochs=10 seed=range(5)
quick: dataset.samples=10000 seed=range(3)
redraws: [model.seed]
every_sweep: {panel: "{dataset}", measures: [leak_auc, test_auc, leak_auc_baseline, probe_auc, epsilon]}
sweeps:
  - {run: defense=none, series: No defence}
  - {run: "defense=distance_correlation defense.weight=0.3,3", series: Distance correlation, x: defense.weight}
  - {run: "defense=bottleneck defense.weight=0.01,0.1,1", series: Bottleneck, x: defense.weight}
  - {run: "defense=pruning defense.share=0.9,0.99", series: Pruning, x: defense.share}
  - {run: "defense=quantization defense.bits=2,4", series: Quantisation, x: defense.bits}
  - {run: "defense=isotropic_noise defense.ratio=2,5,10,25", series: Isotropic noise, x: defense.ratio}
  - {run: defense=max_norm, series: Max-norm}
  - {run: "defense=marvell defense.strength=1,4,25", series: Marvell, x: defense.strength}
  - {run: "defense=label_dp defense.epsilon=0.5,1,2,4", series: Label DP, x: defense.epsilon}
  - {run: defense=no_gradients, series: No gradients}
plots:
  - {measure: leak_auc, with: [test_auc, leak_auc_baseline, probe_auc], kind: trade_off, xlabel: Test AUC, ylabel: Leak AUC}
