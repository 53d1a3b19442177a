"""The Python calls that audit a user's own model."""
