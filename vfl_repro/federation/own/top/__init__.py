"""A user's top model: how to call it, and what its outputs mean."""
