"""Convolutions that are faster than torch's on a CPU."""
