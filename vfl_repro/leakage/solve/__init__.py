"""inversion=solve: linear algebra recovers each image's features, and descent its pixels."""

from vfl_repro.leakage.solve.method import Solve

__all__ = ["Solve"]
