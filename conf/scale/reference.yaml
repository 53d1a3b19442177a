# The figures in outputs/reference: every replicate that a claim needs, within about one CPU hour in all.
defaults:
  - paper
  - _self_

name: reference
variant: reference
studies:
  evasion: pool=128 resample=true
  leakage: images=24 batch_size=8 rounds=180
datasets:
  evasion:
    fashion_mnist: model=small model.batch_size=128
    cifar10: model=small model.batch_size=512 model.epochs=3
    credit: model.batch_size=512
    real_sim: model.batch_size=128
    imdb: dataset.samples=1000 model.batch_size=128
