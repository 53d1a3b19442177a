"""Gradient leakage: federated rounds as the server sees them, inversions, defences and scores."""
