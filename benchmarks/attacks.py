"""ASR against queries for every attack, each tuned on validation samples."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import common
from benchmarks.art_square import ArtSquare
from benchmarks.common import (
    SEEDS,
    TUNING_SEED,
    Row,
    attack_outer_pair,
    grid,
    interval_row,
    over_seeds,
    spelt,
    victim,
)
from vfl_repro.analysis.statistics import Interval, wilson
from vfl_repro.analysis.style import COLOURS, log_scale, plot_band, styled
from vfl_repro.errors import UserError
from vfl_repro.evasion import Attack, Corner, LabelSearch, Nes, SignHunter, Square, Threat, WhiteBox

THREATS = (("targeted", 0.3), ("untargeted", 0.15))
BUDGETS = (10, 25, 50, 100, 250, 500, 1000, 2000)
Grids = dict[str, tuple[Callable[..., Attack], list[dict[str, Any]]]]
GRIDS: Grids = {
    "nes, authors' settings": (Nes, [{}]),
    "nes, tuned": (Nes, grid(sigma=(0.01, 0.1), step=(0.25, 0.5, 1.0), momentum=(0.9, 1.0))),
    "sign_hunter": (SignHunter, [{}]),
    "square": (Square, grid(share=(0.03, 0.1, 0.3))),
    "ART's square": (ArtSquare, grid(share=(0.03, 0.1, 0.3), budget=(2000,))),
    "label_search": (LabelSearch, [{}]),
    "corner": (Corner, [{}]),
    "white_box": (WhiteBox, [{}]),
}


@dataclass(frozen=True)
class Plan:
    """`pool` test samples for each seed. An attack with memory runs afresh at each of `fresh`."""

    name: str
    model: str
    pool: int
    tuning_pool: int
    tuning_budget: int
    fresh: tuple[int, ...] = (10, 50, 100, 500, 2000)
    seeds: range = SEEDS


PLANS = (
    Plan("FashionMNIST, small model", common.SMALL, pool=256, tuning_pool=256, tuning_budget=2000),
    Plan("Credit", common.CREDIT, pool=256, tuning_pool=256, tuning_budget=2000),
    Plan("IMDB (2,000 reviews, MiniLM)", common.IMDB, pool=64, tuning_pool=64, tuning_budget=1000),
)


def run() -> list[Row]:
    return [row for plan in PLANS for row in measure(plan, GRIDS)]


def measure(plan: Plan, grids: Grids) -> list[Row]:
    if "ART's square" in grids and not find_spec("art"):
        raise UserError('This benchmark needs ART. Run: pip install ".[benchmarks]"')
    rows = []
    for (goal, beta), (name, (kind, candidates)) in product(THREATS, grids.items()):
        threat = Threat(goal, beta=beta, queries=plan.tuning_budget)
        settings = _tuned(plan, kind, candidates, threat)
        where = {"model": plan.name, "goal": goal, "beta": beta, "attack": name}
        where |= {"settings": spelt(settings)}
        for budget, values in _curves(plan, kind(**settings), goal, beta).items():
            size = {"seeds": len(plan.seeds), "samples": plan.pool, "budget": budget}
            rows.append(where | size | _interval(values))
        print(rows[-1], flush=True)
    return rows


def _interval(successes: list[np.ndarray]) -> Row:
    """Over seeds, or with only one over its samples."""
    if len(successes) > 1:
        return over_seeds([of_seed.mean() for of_seed in successes])
    (only,) = successes
    return interval_row("asr", *wilson(only.sum(), len(only)))


def _tuned(
    plan: Plan, kind: Callable[..., Attack], candidates: list[dict[str, Any]], threat: Threat
) -> dict[str, Any]:
    def score(settings: dict[str, Any]) -> tuple[float, float]:
        target = victim(plan.model, "validation")
        found = attack_outer_pair(
            target, kind(**settings), threat, seed=TUNING_SEED, pool=plan.tuning_pool
        )
        return found.success.mean(), -found.queries.mean()

    return max(candidates, key=score) if len(candidates) > 1 else candidates[0]


def _curves(plan: Plan, attack: Attack, goal: str, beta: float) -> dict[int, list[np.ndarray]]:
    """Each seed's successes at each budget."""
    curves: dict[int, list[np.ndarray]] = {}
    # Without memory, one run at the largest budget tells what each smaller one would find.
    budgets = plan.fresh if attack.has_memory else BUDGETS[-1:]
    for budget, seed in product(budgets, plan.seeds):
        threat = Threat(goal, beta=beta, queries=budget)
        found = attack_outer_pair(victim(plan.model), attack, threat, seed=seed, pool=plan.pool)
        for cut in [budget] if attack.has_memory else BUDGETS:
            curves.setdefault(cut, []).append(found.success & (found.queries <= cut))
    return curves


def draw(table: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    models = list(table["model"].unique())
    legend = {}
    with styled():
        figure = Figure(figsize=(8, 0.7 + 2.5 * len(models)), layout="constrained")
        panels = figure.subplots(len(models), len(THREATS), squeeze=False)
        cases = table.groupby(["model", "goal", "beta"], sort=False)
        for ((model, goal, beta), panel), axes in zip(cases, panels.flat, strict=True):
            for attack, rows in panel.groupby("attack", sort=False):
                colour = COLOURS[list(GRIDS).index(attack)]
                band = Interval(rows["asr"], rows["asr_low"], rows["asr_high"])
                plot_band(
                    axes, rows["budget"], band, attack, color=colour, marker=".", linestyle="-"
                )
                legend[attack] = axes.lines[-1]
            seeds, samples = panel[["seeds", "samples"]].iloc[0]
            title = f"{model}\n{goal}, β={beta}, {seeds} × {samples} samples"
            axes.set(title=title, xlabel="Query budget", ylabel="Attack success rate")
            log_scale(axes)
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
        figure.savefig(path, dpi=110)
