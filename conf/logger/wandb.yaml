_target_: vfl_repro.records.tracking.WandbTracker
mode: offline  # offline sends nothing; online needs `wandb login`
project: vfl-repro
entity: null
