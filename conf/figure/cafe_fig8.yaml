name: cafe_fig8
title: PSNR by epoch, with and without labels
about: Horizontal, in the paper's form of PSNR.
base: >-
  study=leakage protocol=authors inversion=cafe dataset=cifar10,cifar100,linnaeus5
  federation=horizontal images=400 batch_size=40 rounds=8000 labels_given=false seed=range(5)
quick: seed=0 images=24 batch_size=8 rounds=180
sweeps:
  - {run: "labels_given=false,true", panel: "{dataset}", series: "Labels {labels_given}", measures: [psnr_by_epoch]}
plots:
  - {measure: psnr_by_epoch, kind: curves, xlabel: Epoch, ylabel: PSNR (dB)}
