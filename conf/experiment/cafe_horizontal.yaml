# @package _global_
# Leakage: the horizontal CIFAR-10 setting of Table 6 in the CAFE paper.
defaults:
  - override /study: leakage
  - override /dataset: cifar10
  - override /federation: horizontal
  - override /inversion: cafe

images: 400
batch_size: 40
