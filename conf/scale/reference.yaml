# The figures in outputs/reference: every replicate that a claim needs, within a few CPU hours in all.
# Credit is left at the paper's settings.
defaults:
  - paper
  - _self_

name: reference
variant: reference
studies:
  leakage: images=24 batch_size=8 rounds=180
datasets:
  evasion:
    fashion_mnist: pool=128 resample=true model=small model.batch_size=128
    cifar10: pool=64 resample=true threat.queries=500 model=small model.batch_size=512 model.epochs=3
    real_sim: pool=128 resample=true
    caltech7: pool=64 resample=true
    imdb: pool=64 resample=true
