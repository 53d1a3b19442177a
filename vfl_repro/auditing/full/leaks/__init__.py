"""What a training gives away, for each party."""
