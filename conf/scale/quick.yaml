# Small enough for two cores. Each figure states what was reduced.
defaults:
  - paper
  - _self_

name: quick
variant: quick
studies:
  evasion: seed=range(3) rounds=300 pool=128 resample=true threat.queries=500
datasets:
  evasion:
    fashion_mnist: model=small
    cifar10: model=small
    imdb: dataset.samples=2000 dataset.encoder=sentence-transformers/all-MiniLM-L6-v2
