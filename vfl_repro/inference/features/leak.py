"""Measures the leak of a client's features. Only this side sees the true ones.

It hands each attack the server's view, scores what is rebuilt, and sets that beside what the server
could have had without this client's embeddings.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.data.types import Features, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import take
from vfl_repro.federation.own.architecture import redraw
from vfl_repro.inference.features.attacks import Decoder
from vfl_repro.inference.features.scores import Scorer
from vfl_repro.inference.features.view import (
    SIDE_KNOWLEDGE,
    FeatureAttack,
    ServerView,
    SideKnowledge,
)
from vfl_repro.inference.trial import Leak, Trial
from vfl_repro.support.progress import check_time
from vfl_repro.support.runtime import seeded
from vfl_repro.support.settings import checked, whole_number

KNOWN_SHARE = 0.05
FEWEST_KNOWN = 200
FEWEST_ROWS = 5
MAX_VALUES = 2**26

Knowledge = Literal["rows", "bottom", "architecture", "statistics"]


@dataclass(frozen=True)
class RowCounts:
    """How many training rows the server knows in full, and on how many others it is scored."""

    known: int
    scored: int

    @classmethod
    def of(cls, data: VerticalData, party: int, known: int | None, scored: int) -> "RowCounts":
        """From the settings `known_rows` and `scored_rows`, checked against the data."""
        count = len(data.train)
        if count < 2 * FEWEST_ROWS:
            raise UserError(f"{count} training rows are too few. Use {2 * FEWEST_ROWS} or more.")
        if known is None:
            known = min(max(round(KNOWN_SHARE * count), FEWEST_KNOWN), count // 2)
        known = whole_number("known_rows", known, FEWEST_ROWS, count - FEWEST_ROWS)
        scored = min(whole_number("scored_rows", scored, FEWEST_ROWS), count - known)
        features = math.prod(data.train.features[party].shape[1:])
        if (known + scored) * features > MAX_VALUES:
            raise UserError(
                f"{known + scored:,} rows of {features:,} features are past the limit of "
                f"{MAX_VALUES:,} values. Lower known_rows and scored_rows."
            )
        return cls(known, scored)


def measure(trial: Trial, attacks: Mapping[str, FeatureAttack], rows: RowCounts) -> Leak:
    """Run the attacks as the server, on the trial's party."""
    view, side, scorer = views_of(trial, rows)
    lacking = [name for name, attack in attacks.items() if _lacks_bottom(attack, side)]
    if len(lacking) == len(attacks):
        raise UserError(
            f"A recording does not hold the trained bottom, which {', '.join(lacking)} would need. "
            "Give the model that the training ended with, or use feature_attack=decoder."
        )
    possible = {name: attack for name, attack in attacks.items() if name not in lacking}
    results = {name: _run(name, attack, view, side) for name, attack in possible.items()}
    rebuilt = {name: values for name, values in results.items() if values is not None}
    if not rebuilt:
        raise UserError(
            f"None of the feature attacks {', '.join(attacks)} applies to this bottom. Leave "
            "feature_attack out."
        )
    table = pd.DataFrame(
        {"attack": name, "knows": _knowledge_in_words(attacks[name]), **scorer.overall(values)}
        for name, values in rebuilt.items()
    )
    if table["r2"].isna().all():
        raise UserError("This party's features are the same in every row. Choose another party.")
    strongest = table["attack"][table["r2"].idxmax()]
    baseline = _decoded(Decoder(), view, side, ServerView.without_client)
    from_labels = _decoded(Decoder(steps=0), view, side, _labels_only)
    metrics: dict[str, Any] = {}
    for kind, value in scorer.overall(baseline).items():
        metrics[f"leak_{kind}"] = table[kind].max()
        metrics[f"baseline_{kind}"] = value
    metrics["labels_r2"] = scorer.overall(from_labels)["r2"]
    metrics["strongest_attack"] = strongest

    images = {}
    if view.pixel_range and view.shape[0] in (1, 3):
        images["reconstructions"] = scorer.picture([*rebuilt.values(), baseline])
    return Leak(
        metrics,
        by_epoch=_by_epoch(trial.curve_epochs(), view, side, scorer),
        tables={"attacks": table, "columns": _by_column(scorer, rebuilt, strongest, baseline)},
        images=images,
        details={
            "known_rows": rows.known,
            "scored_rows": rows.scored,
            "r2_interval": scorer.r2_interval(rebuilt[strongest]),
            "not_applicable": [name for name in results if name not in rebuilt],
        },
        lacking=lacking,
    )


def _lacks_bottom(attack: FeatureAttack, side: SideKnowledge) -> bool:
    return side.bottom is None and bool({"bottom", "architecture"} & set(attack.knows))


def views_of(trial: Trial, rows: RowCounts) -> tuple[ServerView, SideKnowledge, Scorer]:
    """The server's view of the scored rows, all the side knowledge there is, and the truth."""
    data = trial.data
    share = data.train.features[trial.party]
    count = rows.known + rows.scored
    chosen = trial.rows[:count]
    (true,) = take([share], chosen, trial.device)
    if not true.isfinite().all():
        raise UserError("Features with NaN or infinite values cannot be scored. Fill them in.")
    shape = tuple(true.shape[1:])
    true = true.reshape(count, -1).float()
    pixel_range = _pixel_range(share)
    whole_numbers = _whole_numbers(share)

    last_sent = trial.sent(chosen)
    in_training = trial.tape.values[:, :count].to(trial.device)
    embeddings = torch.cat([in_training, last_sent.pop(trial.party)[None]])
    others = torch.cat([true.new_zeros(count, 0), *last_sent], dim=1)
    labels = torch.as_tensor(data.train.labels[chosen], dtype=torch.int64, device=trial.device)
    one_hot = nn.functional.one_hot(labels, len(data.class_names)).float()

    def view(part: slice) -> ServerView:
        # Copies, since a slice keeps the other rows within reach.
        return ServerView(
            embeddings=embeddings[:, part].clone(),
            labels=one_hot[part].clone(),
            others=others[part].clone(),
            shape=shape,
            pixel_range=pixel_range,
            seed=trial.attackers_seed,
            whole_numbers=whole_numbers,
        )

    known = true[: rows.known].clone()
    bottom = trial.bottom
    architecture = copy.deepcopy(bottom)
    if architecture is not None:
        with seeded(trial.attackers_seed):
            redraw(architecture, everything=True)
    side = SideKnowledge(
        rows=(view(slice(rows.known)), known),
        bottom=bottom,
        architecture=architecture,
        statistics=(known.mean(0), known.std(0)),
    )
    scorer = Scorer(data.clients[trial.party], true[rows.known :].cpu(), shape, pixel_range)
    return view(slice(rows.known, None)), side, scorer


def _pixel_range(share: Features) -> tuple[float, float] | None:
    """None unless the features are images, and not all blank."""
    if share.ndim != 4:
        return None
    low = float(share.min())
    high = float(share.max())
    return (low, high) if low < high else None


def _whole_numbers(share: Features) -> dict[int, range]:
    """The range of each feature of a table or sequence that only takes whole values."""
    if not isinstance(share, np.ndarray) or share.ndim == 4:
        return {}
    columns = share.reshape(len(share), -1).T
    return {
        feature: range(int(values.min()), int(values.max()) + 1)
        for feature, values in enumerate(columns)
        if np.isfinite(values).all() and (values % 1 == 0).all()
    }


def _run(name: str, attack: FeatureAttack, view: ServerView, side: SideKnowledge) -> Tensor | None:
    """What the attack rebuilds, from copies of the view and of what it declares that it knows."""
    for field in attack.knows:
        checked(f"feature_attack.{name}.knows", field, Knowledge)
    given = SideKnowledge(**{field: getattr(side, field) for field in attack.knows})
    check_time()
    values = attack.rebuild(copy.deepcopy(view), copy.deepcopy(given))
    if values is None:
        return None
    values = torch.as_tensor(values).detach().cpu().float()
    shape = (len(view.labels), math.prod(view.shape))
    if values.numel() != math.prod(shape) or not values.isfinite().all():
        raise UserError(
            f"The feature attack {name} must return finite values of shape {shape}. It gave the "
            f"shape {tuple(values.shape)}."
        )
    values = values.reshape(shape)
    return values.clamp(*view.pixel_range) if view.pixel_range else values


def _knowledge_in_words(attack: FeatureAttack) -> str:
    return ", ".join(SIDE_KNOWLEDGE[field] for field in attack.knows) or "nothing"


def _labels_only(view: ServerView) -> ServerView:
    return replace(view.without_client(), others=view.others[:, :0])


def _decoded(
    decoder: Decoder, view: ServerView, side: SideKnowledge, cut: Callable[[ServerView], ServerView]
) -> Tensor:
    """From the same known rows, with only the part of the server's view that `cut` leaves."""
    assert side.rows is not None
    known_view, known_features = side.rows
    values = decoder.rebuild(cut(view), SideKnowledge(rows=(cut(known_view), known_features))).cpu()
    return values.clamp(*view.pixel_range) if view.pixel_range else values


def _by_column(
    scorer: Scorer, rebuilt: Mapping[str, Tensor], strongest: str, baseline: Tensor
) -> pd.DataFrame:
    of_baseline = scorer.by_column(baseline).drop(columns="column").add_prefix("baseline_")
    columns = scorer.by_column(rebuilt[strongest]).join(of_baseline)
    for name, values in rebuilt.items():
        columns[f"{name}_r2"] = scorer.by_column(values)["r2"]
    # Each column's worst case, which need not come from the attack that is strongest overall.
    columns["r2"] = columns[[f"{name}_r2" for name in rebuilt]].max(axis=1)
    return columns


def _by_epoch(
    epochs: list[int], view: ServerView, side: SideKnowledge, scorer: Scorer
) -> pd.DataFrame:
    """A linear decoder's R², from the party's embeddings in one epoch and in all up to it."""

    def r2(heard: slice) -> float:
        def cut(whole: ServerView) -> ServerView:
            return replace(_labels_only(whole), embeddings=whole.embeddings[heard])

        rebuilt = _decoded(Decoder(steps=0), view, side, cut)
        return float(scorer.by_column(rebuilt)["r2"].mean())

    rows = [(epoch, r2(slice(epoch - 1, epoch)), r2(slice(epoch))) for epoch in epochs]
    return pd.DataFrame(rows, columns=["epoch", "one_epoch_r2", "linear_r2"])
