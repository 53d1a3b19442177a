_target_: vfl_repro.records.tracking.WandbTracker
mode: offline  # offline sends nothing; online needs `wandb login`
project: vfl-repro
entity: null
private_rows: false  # true also logs rows, cells and recovered images of your own data
