name: leakage_defenses
title: A patient attacker against each defence of the gradients
about: >-
  Our own question. solve attacks the untrained CAFE network, vertically, and stops watching once it
  has all that it needs. The accuracy is that of a model trained under the defence for 250 rounds.
base: >-
  study=leakage dataset=cifar10 images=40 batch_size=20 accuracy_rounds=250
  rounds=34,100,200,400,1000,2000,10000 seed=range(3)
quick: rounds=34,150,500,2000 seed=0
every_sweep: {panel: "{dataset}", x: rounds, measures: [plain_psnr_by_image, defended_accuracy, epsilon]}
sweeps:
  - {run: defense=quantization, series: "Quantisation, 4 bits"}
  - {run: defense=pruning, series: "Pruning, 90%"}
  - {run: defense=fake_gradients, series: Fake gradients}
  - {run: defense=none, series: No defence}
  - {run: defense=hidden_indices, series: Hidden indices}
  - {run: defense=clipped_noise, series: "Batch clipping, σ=0.001"}
  - {run: defense=sample_clipping, quick: "rounds=34,150,500", series: "Sample clipping, σ=1"}
columns: 2
plots:
  - {measure: plain_psnr_by_image, kind: curves, xlabel: Rounds watched at most, ylabel: PSNR (dB), log_x: true}
  - {measure: defended_accuracy, kind: bars, at: 34, xlabel: Test accuracy}
