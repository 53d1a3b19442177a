# @package _global_
study: report
runs: ???  # a folder of runs or sweeps, or a list of folders
