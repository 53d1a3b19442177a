"""One module for each source of data, and what they have in common."""
