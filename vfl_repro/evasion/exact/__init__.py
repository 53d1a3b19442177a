"""The exact worst case of an ensemble of trees. `answers` is the way in, and `solver` the core."""
