name: inference_features
title: Feature leak against utility on Credit
about: The server rebuilds the first 12 of 23 columns. Each line is one defence over its strengths, and rings mark the best trade-offs. The baseline is that of the undefended model.
base: study=inference secret=features dataset=credit dataset.clients=2 model.epochs=10 feature_attack=[decoder,inversion] seed=range(5)
quick: dataset.samples=10000 scored_rows=1000 feature_attack.inversion.steps=300 seed=range(3)
redraws: [model.seed]
every_sweep: {panel: "{dataset}", measures: [leak_r2, test_auc, baseline_r2, epsilon]}
sweeps:
  - {run: defense=none, series: No defence}
  - {run: "defense=distance_correlation defense.weight=0.3,3", series: Distance correlation, x: defense.weight}
  - {run: "defense=bottleneck defense.weight=0.001,0.01", series: Bottleneck, x: defense.weight}
  - {run: "defense=pruning defense.share=0.9,0.99", series: Pruning, x: defense.share}
  - {run: "defense=quantization defense.bits=2,4", series: Quantisation, x: defense.bits}
  - {run: "defense=embedding_noise defense.sigma=0.1,1", series: Noise, x: defense.sigma}
  - {run: "defense=embedding_noise defense.frozen=true defense.sigma=0.3,4", series: "Noise, frozen", x: defense.sigma}
  - {run: "defense=narrow defense.width=1,4", series: Narrow, x: defense.width}
  - {run: defense=client_votes, series: Votes}
plots:
  - {measure: leak_r2, with: [test_auc, baseline_r2], kind: trade_off, xlabel: Test AUC, ylabel: Leak R²}
