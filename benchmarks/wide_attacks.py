"""The attacks on the paper's wide FashionMNIST model, where a query costs 500 times more."""

from benchmarks import attacks
from benchmarks.art_square import ArtSquare
from benchmarks.attacks import Plan, draw
from benchmarks.common import WIDE, Row, grid
from vfl_repro.evasion import Nes, Square, WhiteBox

__all__ = ["draw", "run"]

FEW = Plan(
    "FashionMNIST, paper's model",
    WIDE,
    pool=24,
    tuning_pool=8,
    tuning_budget=300,
    fresh=(2000,),
    seeds=range(1),
)
# An attack with memory needs many samples to learn from, which small budgets can afford.
MANY = Plan(
    "FashionMNIST, paper's model, fresh runs",
    WIDE,
    pool=64,
    tuning_pool=8,
    tuning_budget=100,
    fresh=(50, 100),
)
GRIDS = attacks.GRIDS | {
    "nes, tuned": (Nes, grid(sigma=(0.1, 0.5), step=(0.25, 1.0), momentum=(0.9,))),
    "square": (Square, [{"share": 0.1}]),
    "ART's square": (ArtSquare, [{"share": 0.1, "budget": 2000}]),
    "white_box": (WhiteBox, [{"restarts": 10}]),
}


def run() -> list[Row]:
    few = {name: value for name, value in GRIDS.items() if name != "label_search"}
    many = {name: GRIDS[name] for name in ("corner", "label_search")}
    return attacks.measure(FEW, few) + attacks.measure(MANY, many)
