"""From features to pixels."""
