"""Ensembles of trees: their plain form, reading a library's, training one, and the fixes."""
