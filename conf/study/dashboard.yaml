# @package _global_
study: dashboard
entity: null  # your wandb user or team
project: vfl-repro
save: true  # false only writes each dashboard's definition, and needs no account
