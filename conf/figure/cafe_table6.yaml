name: cafe_table6
title: CAFE's regularisers
about: >-
  PSNR in the paper's form. Under protocol=authors ξ gates the batch's mean total variation, at 0.128 a
  value. Under protocol=strict it gates each image's, at 0.03, which lies below nearly every CIFAR image's.
base: >-
  study=leakage protocol=authors inversion=cafe dataset=cifar10,cifar100,linnaeus5
  federation=horizontal,vertical images=400 batch_size=40 rounds=8000 labels_given=false seed=range(5)
quick: seed=0 images=24 batch_size=8 rounds=180
reference: dataset=cifar10 federation=vertical
every_sweep: {panel: "{dataset}, {federation}", measures: [psnr_by_image]}
sweeps:
  - {run: "", series: All terms}
  - {run: inversion.xi=0 inversion.batch_xi=0, series: ξ=0}
  - {run: inversion.beta=0, series: β=0}
  - {run: inversion.gamma=0, series: γ=0}
columns: 2
plots:
  - {measure: psnr_by_image, kind: bars, xlabel: PSNR (dB)}
table: Terms
published:
  "CIFAR-10, horizontal": {"All terms": 35.03, "ξ=0": 26.53, "β=0": 23.19, "γ=0": 25.41}
  "CIFAR-100, horizontal": {"All terms": 36.9, "ξ=0": 27.43, "β=0": 22.09, "γ=0": 18.14}
  "Linnaeus 5, horizontal": {"All terms": 36.37, "ξ=0": 28.99, "β=0": 31.67, "γ=0": 24.17}
  "CIFAR-10, vertical": {"All terms": 43.31, "ξ=0": 42.03, "β=0": 30.37, "γ=0": 12.67}
  "CIFAR-100, vertical": {"All terms": 48.1, "ξ=0": 36.69, "β=0": 38.38, "γ=0": 12.48}
  "Linnaeus 5, vertical": {"All terms": 35.06, "ξ=0": 34.4, "β=0": 31.29, "γ=0": 11.72}
replicates: 5
claims:
  - {text: "The threshold ξ helps", measure: psnr_by_image, of: {series: "All terms"}, minus: {series: "ξ=0"}, above: 0, each_panel: true}
  - {text: "Total variation helps", measure: psnr_by_image, of: {series: "All terms"}, minus: {series: "β=0"}, above: 0, each_panel: true}
  - {text: "Matching H helps", measure: psnr_by_image, of: {series: "All terms"}, minus: {series: "γ=0"}, above: 0, each_panel: true}
