"""Hands each feature attack its view, and sets what it found beside what needed no embedding.

How near rebuilt features are to the true ones. Both are flat: (rows, features).
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError, require_choice, require_int
from vfl_repro.federation.batches import take
from vfl_repro.inference.architectures import redraw
from vfl_repro.inference.features.attacks import Decoder
from vfl_repro.inference.features.view import (
    SIDE_KNOWLEDGE,
    FeatureAttack,
    ServerView,
    SideKnowledge,
)
from vfl_repro.inference.trial import Leak, Trial
from vfl_repro.leakage.scores import psnr
from vfl_repro.support.runtime import seeded

SSIM_WINDOW = 7
RESAMPLES = 400


@dataclass(frozen=True)
class Scorer:
    client: Client
    true: Tensor
    shape: tuple[int, ...]
    pixel_range: tuple[float, float] | None

    def _columns(self) -> list[tuple[str, int]]:
        """Each column's name and number of features. A view or a strip is one column."""
        holds = self.client.holds
        count = self.true.shape[1]
        widths = self.client.widths or [1] * len(holds)
        if sum(widths) == count:
            return list(zip(holds, widths, strict=True))
        return [(self.client.name, count)]

    def by_column(self, rebuilt: Tensor) -> pd.DataFrame:
        """R², which a constant column lacks, and for categories the accuracy."""
        names, widths = zip(*self._columns(), strict=True)
        parts = (values.double().split(widths, dim=1) for values in (self.true, rebuilt))
        rows = []
        for name, true, guess in zip(names, *parts, strict=True):
            total = float((true - true.mean(0)).square().sum())
            r2 = 1 - float((guess - true).square().sum()) / total if total > 1e-20 else np.nan
            one_hot = name in self.client.categorical
            rows.append((name, r2, _accuracy(guess, true) if one_hot else np.nan))
        return pd.DataFrame(rows, columns=["column", "r2", "accuracy"])

    def r2_interval(self, rebuilt: Tensor) -> tuple[float, float]:
        """Of the mean R²: 95% of resamplings of the rows lie within it."""
        widths = [width for _, width in self._columns()]
        true = self.true.double()
        errors, totals = (
            torch.stack([part.sum(1) for part in values.square().split(widths, dim=1)], 1).numpy()
            for values in (rebuilt - true, true - true.mean(0))
        )
        varies = totals.sum(0) > 1e-20
        count = len(true)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        r2 = 1 - (draws @ errors[:, varies]) / (draws @ totals[:, varies])
        low, high = np.quantile(r2.mean(1), [0.025, 0.975])
        return float(low), float(high)

    def overall(self, rebuilt: Tensor) -> dict[str, float]:
        found = {"r2": float(self.by_column(rebuilt)["r2"].mean())}
        if self.pixel_range:
            images = self.as_images(rebuilt), self.as_images(self.true)
            # The median: a blank strip is rebuilt exactly, and would swamp a mean of decibels.
            found["psnr"] = float(psnr(*images).median())
            if (side := min(self.shape[1:])) >= 3:
                window = min(SSIM_WINDOW, side - 1 + side % 2)
                found["ssim"] = _ssim(*images, window)
        return found

    def as_images(self, values: Tensor) -> Tensor:
        """From 0 to 1."""
        assert self.pixel_range is not None
        low, high = self.pixel_range
        return ((values - low) / (high - low)).clamp(0, 1).unflatten(1, self.shape)


def _accuracy(guess: Tensor, true: Tensor) -> float:
    """A missing cell, which is all zeros, is a category too."""
    guessed, real = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1).argmax(1) for x in (guess, true))
    return float((guessed == real).double().mean())


def _ssim(rebuilt: Tensor, true: Tensor, window: int) -> float:
    # A flat window that fits the strip, which may be narrower than the usual 11 pixels.
    value = structural_similarity_index_measure(
        rebuilt, true, gaussian_kernel=False, kernel_size=window, data_range=1.0
    )
    return float(torch.as_tensor(value))


KNOWN_SHARE = 0.05
FEWEST_KNOWN = 200
FEWEST_ROWS = 5
MAX_VALUES = 2**26
SHOWN = 16


@dataclass(frozen=True)
class Rows:
    """How many training rows the server knows in full, and on how many others it is scored."""

    known: int
    scored: int

    @classmethod
    def of(cls, data: VerticalData, party: int, known: int | None, scored: int) -> "Rows":
        count = len(data.train)
        if count < 2 * FEWEST_ROWS:
            raise UserError(f"{count} training rows are too few. Use {2 * FEWEST_ROWS} or more.")
        if known is None:
            known = min(max(round(KNOWN_SHARE * count), FEWEST_KNOWN), count // 2)
        known = require_int("known_rows", known, FEWEST_ROWS, count - FEWEST_ROWS)
        scored = min(require_int("scored_rows", scored, FEWEST_ROWS), count - known)
        features = math.prod(data.train.features[party].shape[1:])
        if (known + scored) * features > MAX_VALUES:
            raise UserError(
                f"{known + scored:,} rows of {features:,} features are past the limit of "
                f"{MAX_VALUES:,} values. Lower known_rows and scored_rows."
            )
        return cls(known, scored)


def views_of(trial: Trial, rows: Rows) -> tuple[ServerView, SideKnowledge, Scorer]:
    """The server's view of the scored rows, all the side knowledge there is, and the truth."""
    data = trial.data
    party = trial.party
    count = rows.known + rows.scored
    chosen = trial.rows[:count]
    (true,) = take([data.train.features[party]], chosen, trial.device)
    if not true.isfinite().all():
        raise UserError("Features with NaN or infinite values cannot be scored. Fill them in.")
    shape = tuple(true.shape[1:])
    true = true.flatten(1).float() if true.ndim > 1 else true[:, None]
    share = data.train.features[party]
    pixel_range = (float(share.min()), float(share.max())) if len(shape) == 3 else None
    pixel_range = pixel_range if pixel_range and pixel_range[0] < pixel_range[1] else None
    others = trial.sent(chosen)
    sent = torch.cat([trial.tape.values[:, :count].to(trial.device), others.pop(party)[None]])
    labels = torch.as_tensor(data.train.labels[chosen], dtype=torch.int64, device=trial.device)
    one_hot = nn.functional.one_hot(labels, len(data.class_names)).float()
    joined = torch.cat([one_hot[:, :0], *others], dim=1)

    def view(some: slice) -> ServerView:
        # Copies, since a slice keeps the other rows within reach.
        own, classes, rest = (part.clone() for part in (sent[:, some], one_hot[some], joined[some]))
        return ServerView(own, classes, rest, shape, pixel_range, trial.attackers_seed)

    known = true[: rows.known].clone()
    bottom = trial.federation.bottoms[party]
    with seeded(trial.attackers_seed):
        architecture = copy.deepcopy(bottom)
        redraw(architecture, everything=True)
    statistics = known.mean(0), known.std(0)
    side = SideKnowledge((view(slice(rows.known)), known), bottom, architecture, statistics)
    scorer = Scorer(data.clients[party], true[rows.known :].cpu(), shape, pixel_range)
    return view(slice(rows.known, None)), side, scorer


def measure(trial: Trial, attacks: Mapping[str, FeatureAttack], rows: Rows) -> Leak:
    view, side, scorer = views_of(trial, rows)
    results = {name: _run(name, attack, view, side, scorer) for name, attack in attacks.items()}
    rebuilt = {name: values for name, values in results.items() if values is not None}
    if not rebuilt:
        raise UserError(
            f"None of the feature attacks {', '.join(attacks)} applies to this bottom. Leave "
            "feature_attack out."
        )
    table = pd.DataFrame(
        {"attack": name, "knows": _spoken(attacks[name]), **scorer.overall(values)}
        for name, values in rebuilt.items()
    )
    if table["r2"].isna().all():
        raise UserError("This party's features are the same in every row. Choose another party.")
    strongest = table["attack"][table["r2"].idxmax()]
    baseline = _decoded(Decoder(), view, side, ServerView.without_client)
    metrics: dict[str, object] = {}
    for kind, value in scorer.overall(baseline).items():
        metrics |= {f"leak_{kind}": table[kind].max(), f"baseline_{kind}": value}
    from_labels = _decoded(Decoder(0), view, side, _labels_only)
    metrics |= {"labels_r2": scorer.overall(from_labels)["r2"], "strongest_attack": strongest}

    columns = scorer.by_column(rebuilt[strongest]).merge(
        scorer.by_column(baseline).add_prefix("baseline_").drop(columns="baseline_column"),
        left_index=True,
        right_index=True,
    )
    for name, values in rebuilt.items():
        columns[f"{name}_r2"] = scorer.by_column(values)["r2"]
    # Each column's worst case, which need not come from the attack that is strongest overall.
    columns["r2"] = columns[[f"{name}_r2" for name in rebuilt]].max(axis=1)
    images = {}
    if view.pixel_range and view.shape[0] in (1, 3):
        shown = {**rebuilt, "baseline": baseline}
        images["reconstructions"] = _grid(scorer, list(shown.values()))
    details = {
        "known_rows": rows.known,
        "scored_rows": rows.scored,
        "r2_interval": scorer.r2_interval(rebuilt[strongest]),
        "not_applicable": [name for name in results if name not in rebuilt],
    }
    tables = {"attacks": table, "columns": columns}
    return Leak(metrics, _by_epoch(trial, view, side, scorer), tables, [], images, details)


def _run(
    name: str, attack: FeatureAttack, view: ServerView, side: SideKnowledge, scorer: Scorer
) -> Tensor | None:
    for one in attack.knows:
        require_choice(f"feature_attack.{name}.knows", one, SIDE_KNOWLEDGE)
    given = SideKnowledge(**{one: getattr(side, one) for one in attack.knows})
    values = attack.rebuild(*copy.deepcopy((view, given)))
    if values is None:
        return None
    values = torch.as_tensor(values).detach().cpu().float()
    if values.numel() != scorer.true.numel() or not values.isfinite().all():
        raise UserError(
            f"The feature attack {name} must return finite values of shape "
            f"{tuple(scorer.true.shape)}. It gave the shape {tuple(values.shape)}."
        )
    values = values.reshape(scorer.true.shape)
    return values.clamp(*view.pixel_range) if view.pixel_range else values


def _spoken(attack: FeatureAttack) -> str:
    return ", ".join(SIDE_KNOWLEDGE[one] for one in attack.knows) or "nothing"


def _labels_only(view: ServerView) -> ServerView:
    return replace(view.without_client(), others=view.others[:, :0])


def _decoded(
    decoder: Decoder, view: ServerView, side: SideKnowledge, cut: Callable[[ServerView], ServerView]
) -> Tensor:
    """From the same known rows, with only a part of the server's view."""
    assert side.rows is not None
    values = decoder.rebuild(cut(view), SideKnowledge((cut(side.rows[0]), side.rows[1]))).cpu()
    return values.clamp(*view.pixel_range) if view.pixel_range else values


def _by_epoch(trial: Trial, view: ServerView, side: SideKnowledge, scorer: Scorer) -> pd.DataFrame:
    """A linear decoder's R², from the party's embeddings in one epoch and in all up to it."""

    def r2(epochs: slice) -> float:
        def cut(whole: ServerView) -> ServerView:
            return replace(_labels_only(whole), embeddings=whole.embeddings[epochs])

        return float(scorer.by_column(_decoded(Decoder(0), view, side, cut))["r2"].mean())

    rows = [(e, r2(slice(e - 1, e)), r2(slice(e))) for e in trial.curve_epochs()]
    return pd.DataFrame(rows, columns=["epoch", "one_epoch_r2", "linear_r2"])


def _grid(scorer: Scorer, rebuilt: list[Tensor]) -> np.ndarray:
    """A block for each of the first rows: the true strip, and beside it each reconstruction."""
    strips = [scorer.as_images(values[:SHOWN]) for values in (scorer.true, *rebuilt)]
    tall = scorer.shape[1] >= scorer.shape[2]
    zoom = max(1, 112 // max(scorer.shape[1:]))
    tiles = torch.stack(strips, dim=1).expand(-1, -1, 3, -1, -1)
    tiles = tiles.repeat_interleave(zoom, dim=3).repeat_interleave(zoom, dim=4)
    tiles = nn.functional.pad(tiles, [2] * 4, value=1.0)
    blocks = nn.functional.pad(torch.cat(tiles.unbind(1), dim=3 if tall else 2), [8] * 4, value=1.0)
    blocks = nn.functional.pad(blocks, [0] * 7 + [-len(blocks) % 2], value=1.0)
    lines = [torch.cat(list(half), dim=2) for half in blocks.chunk(2)]
    return (255 * torch.cat(lines, dim=1)).round().byte().permute(1, 2, 0).contiguous().numpy()
