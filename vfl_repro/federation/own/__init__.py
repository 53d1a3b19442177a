"""A user's own modules and data: loaded, probed, and adapted to the form that the studies use."""
