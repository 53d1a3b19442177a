"""Fitting rows to gradients, for any model: the route of `solve` on tables."""
