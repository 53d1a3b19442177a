"""Defences of the labels and of the features: changes to a message, a loss or the model."""
