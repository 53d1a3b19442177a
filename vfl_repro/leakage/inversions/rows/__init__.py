"""Inversions for any federation: a sample is one row of features, and the model is replayed."""
