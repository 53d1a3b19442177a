# @package _global_
study: report
runs: ???  # a folder of runs or sweeps, or a list of folders
pivot: null  # two settings, for a heat map and a LaTeX table: [threat.beta,threat.queries]
baseline: null  # the settings of the runs that all others are compared with: {bandit:ts}
metric: null  # for the pivot and the differences; null takes the study's main ones
