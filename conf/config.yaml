# Each study brings its own groups and keys: see study/.
defaults:
  - _self_
  - study: evasion
  - logger: wandb
  - experiment: null

seed: 0  # of the run's random choices; the model and the split have their own
device: auto  # auto, cpu, cuda or cuda:N
threads: null  # null uses every core, or the job's share of them in a parallel sweep
plots: true  # false leaves the plots out of each run's report, which speeds up large sweeps
data_root: null  # a folder in which every dataset is looked for before it is downloaded
objective: null  # the metric that a job returns to a sweeper such as Optuna, or a list of them
config_version: 2  # tells a stored config from those of older releases; leave it

hydra:
  job:
    name: vfl-repro
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${job_folder:${hydra.overrides.task}}
  job_logging:
    formatters:
      simple:
        format: "%(levelname)s: %(message)s"
    handlers:
      console:
        stream: ext://sys.stderr
      file:
        delay: true
    root:
      level: WARNING
  hydra_logging:
    loggers:
      alembic:  # Optuna imports it
        level: WARNING
      # Each job prints its own line.
      hydra._internal.core_plugins.basic_launcher:
        level: WARNING
      hydra_plugins.hydra_joblib_launcher:
        level: WARNING
