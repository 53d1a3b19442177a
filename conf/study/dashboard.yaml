# @package _global_
study: dashboard
entity: null  # your wandb user or team
project: vfl-repro
studies: []  # the import paths of your own studies, which get a dashboard too
save: true  # false only writes each dashboard's definition, and needs no account
