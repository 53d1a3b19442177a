# @package _global_
# Creates or updates a wandb dashboard for each study.
study: dashboard
entity: null  # your wandb user or team
project: vfl-repro  # the wandb project
studies: []  # the import paths of your own studies, which get a dashboard too
save: true  # false only writes each dashboard's definition, and needs no account
