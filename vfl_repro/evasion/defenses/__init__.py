"""Defences against evasion: servers that answer differently, and ways to train the model."""
