"""The full audit: every party under every threat, the leaks, and the changes that help."""
