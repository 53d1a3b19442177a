name: cafe_batch
title: CAFE by batch size on CIFAR-10
about: PSNR in the paper's form.
base: study=leakage protocol=authors inversion=cafe dataset=cifar10 labels_given=false seed=range(5)
quick: seed=0
every_sweep: {panel: "{federation}", series: "K={batch_size}, N={images}", measures: [psnr_by_image]}
sweeps:
  - {run: federation=horizontal images=400 batch_size=40 rounds=8000, quick: images=24 batch_size=4 rounds=360, reference: images=24 batch_size=4 rounds=360}
  - {run: federation=horizontal images=400 batch_size=80 rounds=4000, quick: images=24 batch_size=8 rounds=180, reference: images=24 batch_size=8 rounds=180}
  - {run: federation=horizontal images=400 batch_size=120 rounds=3200, quick: images=24 batch_size=12 rounds=120, reference: images=24 batch_size=12 rounds=120}
  - {run: federation=horizontal images=400 batch_size=160 rounds=2400, quick: images=24 batch_size=16 rounds=120, reference: images=24 batch_size=16 rounds=120}
  - {run: federation=vertical images=40 batch_size=8 rounds=4000, quick: images=6 batch_size=2 rounds=180, reference: images=6 batch_size=2 rounds=180}
  - {run: federation=vertical images=200 batch_size=40 rounds=4000, quick: images=12 batch_size=4 rounds=180, reference: images=12 batch_size=4 rounds=180}
  - {run: federation=vertical images=400 batch_size=80 rounds=4000, quick: images=24 batch_size=8 rounds=180, reference: images=24 batch_size=8 rounds=180}
  - {run: federation=vertical images=800 batch_size=160 rounds=4000, quick: images=36 batch_size=12 rounds=180, reference: images=36 batch_size=12 rounds=180}
plots:
  - {measure: psnr_by_image, kind: bars, xlabel: PSNR (dB)}
table: Batch
published:
  horizontal: {"K=40, N=400": 35.03, "K=80, N=400": 33.14, "K=120, N=400": 32.31, "K=160, N=400": 30.59}
  vertical: {"K=8, N=40": 41.8, "K=40, N=200": 59.51, "K=80, N=400": 57.2, "K=160, N=800": 54.74}
