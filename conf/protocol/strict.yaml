# @package _global_
# Our reading of the papers, with the guarantees of a strict oracle.
protocol: strict
