name: cafe_baselines
title: CAFE against single-batch attacks
about: >-
  PSNR in the paper's form.
  The baselines attack one batch. A "wide margin" is 10 dB in our reading.
base: >-
  study=leakage protocol=authors inversion=cafe dataset=cifar10,cifar100,linnaeus5
  federation=horizontal,vertical images=400 batch_size=40 rounds=8000 labels_given=false seed=range(5)
quick: seed=0 images=24 batch_size=8 rounds=180
reference: dataset=cifar10 federation=vertical
every_sweep: {panel: "{dataset}, {federation}", measures: [psnr_by_image]}
sweeps:
  - {run: "", series: CAFE}
  - {run: inversion.distance=cosine, series: "CAFE, cosine"}
  # Their papers' steps: 4,800, and 300 L-BFGS iterations of up to 20 evaluations.
  - {run: inversion=inverting_gradients images=40 rounds=1 inversion.steps=4800, quick: images=8 rounds=1, reference: images=8 rounds=1 inversion.steps=500, series: Inverting gradients}
  - {run: inversion=dlg images=40 rounds=1 inversion.steps=6000, quick: images=8 rounds=1 inversion.restarts=0, reference: images=8 rounds=1 inversion.steps=500 inversion.restarts=0, series: DLG}
columns: 2
plots:
  - {measure: psnr_by_image, kind: bars, xlabel: PSNR (dB)}
table: Attack
published:
  "CIFAR-10, horizontal": {"CAFE": 35.03, "CAFE, cosine": 30.15, "Inverting gradients": 16.95, "DLG": 10}
  "CIFAR-100, horizontal": {"CAFE": 36.9, "CAFE, cosine": 31.38, "Inverting gradients": 19.74, "DLG": 10}
  "Linnaeus 5, horizontal": {"CAFE": 36.37, "CAFE, cosine": 30.76, "Inverting gradients": 16.42, "DLG": 10}
  "CIFAR-10, vertical": {"CAFE": 43.31, "CAFE, cosine": 30.96, "Inverting gradients": 12.76, "DLG": 10}
  "CIFAR-100, vertical": {"CAFE": 48.1, "CAFE, cosine": 43.68, "Inverting gradients": 10.85, "DLG": 10}
  "Linnaeus 5, vertical": {"CAFE": 35.06, "CAFE, cosine": 34.9, "Inverting gradients": 10.46, "DLG": 10}
replicates: 5
claims:
  - {text: "CAFE beats inverting gradients by a wide margin", measure: psnr_by_image, of: {series: "CAFE"}, minus: {series: "Inverting gradients"}, above: 10, each_panel: true}
  - {text: "CAFE beats DLG by a wide margin", measure: psnr_by_image, of: {series: "CAFE"}, minus: {series: "DLG"}, above: 10, each_panel: true}
