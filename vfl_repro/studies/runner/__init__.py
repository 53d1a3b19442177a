"""From a config to a finished record: composing, building parts, sweeps and resuming."""
