# One wandb run for each job, offline unless you say otherwise.
_target_: vfl_repro.records.tracking.WandbTracker
mode: offline  # offline sends nothing; online needs `wandb login`
project: vfl-repro  # the wandb project
entity: null  # your wandb user or team
private_rows: false  # true also logs rows, cells and recovered images of your own data
tags: []  # for each run: [baseline,draft]
group: null  # wandb's group; null is the run's setting, which its seeds share
