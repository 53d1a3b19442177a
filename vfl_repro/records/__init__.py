"""The run record and its views in wandb."""
