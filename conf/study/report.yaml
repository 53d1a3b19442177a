# @package _global_
# Compares finished runs: tables, figures and paired differences.
study: report
runs: ???  # a folder of runs or sweeps, or a list of folders
table: null  # the metrics of table.tex and table.md: [asr,regret], or with what is best: {asr:higher}
labels: null  # your names for options, keys and metrics: {ets:Ours,asr:Success}
panels: null  # settings whose values each get a panel; null takes all but the method's, [] none
pivot: null  # two settings, for a heat map and a LaTeX table: [threat.beta,threat.queries]
baseline: null  # the settings of the runs that all others are compared with: {bandit:ts}
metric: null  # for the pivot and the differences; null takes the study's main ones
