"""Defences that train the model against a threat, through the one training loop."""
