"""Differential privacy for parameter gradients: clipping each sample, and the ε that it earns."""
