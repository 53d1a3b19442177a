"""Leakage from any federation: the clients' shares as private rows, their scores, and the run."""
