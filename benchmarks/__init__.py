"""Measurements behind the docs. Each module's `run()` gives the rows of one table."""
