"""A module per study. They wire the other packages to a config and hold no algorithm."""
