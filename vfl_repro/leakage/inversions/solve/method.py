"""inversion=solve."""

from vfl_repro.leakage.inversions.solve.images import ImageSolver


class Solve(ImageSolver):
    """Recovers what entered each bottom's first linear layer, and from that the samples."""
