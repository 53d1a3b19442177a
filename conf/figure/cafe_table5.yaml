name: cafe_table5
title: CAFE with and without labels
about: >-
  PSNR in the paper's form.
  The paper gives no vertical batch size; its figure equals that for K=8, so we use K=8 and N=40.
base: >-
  study=leakage protocol=authors inversion=cafe dataset=cifar10,cifar100,linnaeus5
  federation=horizontal,vertical images=400 batch_size=40 rounds=8000 labels_given=false seed=range(5)
quick: seed=0 images=24 batch_size=8 rounds=180
reference: dataset=cifar10,cifar100 federation=horizontal images=8 batch_size=4 rounds=120 model.channels=[16,32]
every_sweep: {panel: "{dataset}, {federation}", series: "Labels {labels_given}", measures: [psnr_by_image]}
sweeps:
  - {run: "federation=horizontal labels_given=false,true"}
  - {run: "federation=vertical labels_given=false,true images=40 batch_size=8 rounds=4000"}
columns: 2
plots:
  - {measure: psnr_by_image, kind: bars, xlabel: PSNR (dB)}
table: Labels
published:
  "CIFAR-10, horizontal": {"Labels not given": 35.03, "Labels given": 35.93}
  "CIFAR-100, horizontal": {"Labels not given": 36.9, "Labels given": 39.51}
  "Linnaeus 5, horizontal": {"Labels not given": 36.37, "Labels given": 38.07}
  "CIFAR-10, vertical": {"Labels not given": 41.8, "Labels given": 40.2}
  "CIFAR-100, vertical": {"Labels not given": 44.42, "Labels given": 40.29}
  "Linnaeus 5, vertical": {"Labels not given": 38.96, "Labels given": 39.5}
replicates: 5
claims:
  - text: Labels matter most where there are many classes
    measure: psnr_by_image
    gain_of: [Labels given, Labels not given]
    of: {panel: "CIFAR-100, horizontal"}
    minus: {panel: "CIFAR-10, horizontal"}
    above: 0
    published: 2.61 dB against 0.90 dB
