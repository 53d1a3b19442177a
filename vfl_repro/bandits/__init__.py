"""Policies that choose which clients to corrupt. NumPy only."""

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.bandits.baselines import FixedArm, Greedy, RandomArm, Ucb
from vfl_repro.bandits.linear import LinearTS
from vfl_repro.bandits.thompson import EmpiricalMaxTS, ThompsonSampling

__all__ = [
    "Arms",
    "Bandit",
    "EmpiricalMaxTS",
    "FixedArm",
    "Greedy",
    "LinearTS",
    "RandomArm",
    "ThompsonSampling",
    "Ucb",
]
