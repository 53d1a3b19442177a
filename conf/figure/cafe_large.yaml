name: cafe_large
title: CAFE on a large set of images
about: >-
  PSNR in the paper's form.
  Horizontal, CIFAR-10. "Recovered" is above 25 dB in our reading.
base: study=leakage protocol=authors inversion=cafe dataset=cifar10 federation=horizontal labels_given=false seed=range(5)
quick: seed=0
sweeps:
  - run: images=2040 batch_size=40 rounds=40800
    quick: images=48 batch_size=8 rounds=360
    reference: images=2040 batch_size=40 rounds=4182 model.channels=[16,64]
    panel: horizontal
    series: "N={images}"
    measures: [psnr_by_epoch, psnr_by_image]
plots:
  - {measure: psnr_by_epoch, kind: curves, xlabel: Epoch, ylabel: PSNR (dB)}
replicates: 5
claims:
  - {text: "CAFE recovers more than 2,000 images", measure: psnr_by_image, statistic: count, where: {above: 25}, of: {series: N=2040}, above: 2000}
