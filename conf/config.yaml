# Each study brings its own groups and keys: see study/.
defaults:
  - _self_
  - study: evasion
  - logger: wandb
  - experiment: null

seed: 0
device: auto  # auto, cpu, cuda or cuda:N
threads: null  # null uses every core, or the job's share of them in a parallel sweep
plots: true  # false leaves the plots out of each run's report, which speeds up large sweeps
data_root: null  # a folder in which every dataset is looked for before it is downloaded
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
  help:
    app_name: vfl-repro
    template: |
      vfl-repro: evasion, inference and gradient-leakage attacks on simulated federations.

      Examples
        vfl-repro                                  E-TS and NES on the embedded digits
        vfl-repro study=audit dataset=table dataset.path=FILE dataset.label=COLUMN minutes=10
        vfl-repro dataset=fashion_mnist attack=corner threat.beta=0.3 threat.queries=100
        vfl-repro -m bandit=ets,ts,random seed=0,1,2 hydra.sweep.dir=outputs/bandits
        vfl-repro study=report runs=outputs/bandits
        vfl-repro dataset=table dataset.path=FILE dataset.label=COLUMN dataset.clients=4
        vfl-repro study=simulation bandit=ets bandit.warmup=200 arms=100 rounds=5000
        vfl-repro study=leakage dataset=cifar10 federation=vertical inversion=solve images=800
        vfl-repro study=inference dataset=credit dataset.clients=2 secret=labels defense=max_norm
        vfl-repro study=paper figure=ets_fig6 scale=quick
        vfl-repro study=dashboard entity=TEAM

      Groups (GROUP=OPTION)

      $APP_CONFIG_GROUPS
      Settings of the chosen study (KEY=VALUE)

      $CONFIG
      -m runs a sweep, and --hydra-help lists Hydra's own flags.
