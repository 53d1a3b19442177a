"""What the gradients of the parties' weights give away of their training rows.

What leaks at the cut layer in training, for each party: the labels, and its features.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from vfl_repro.analysis.statistics import auc_interval, exact_share
from vfl_repro.auditing.inference import default_attacks
from vfl_repro.auditing.steps import Steps
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import in_order, take, widths
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.labels.leak import NOTABLE
from vfl_repro.inference.run import Inference
from vfl_repro.inference.trial import Trial, defenders_seed
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.run import Leakage
from vfl_repro.records.record import Record
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.runtime import full_precision, seeded

Training = tuple[TrainedModel, VerticalData, TrainingDefense]

TAPED_BYTES = 2**30  # in one training; more parties than fit take another
NAMED_COLUMNS = 3
NOTABLE_SHARE = 0.1  # of what a high baseline leaves unknown


@dataclass(frozen=True)
class Leak:
    """One party's. `baseline` is what its attacker gets without the federation's messages.

    `doubt` is a higher figure, if there are signs that the attacks fell short. `accuracy` and
    `balanced_accuracy` are those of the model that was trained, and `metrics` its study's.
    """

    party: str
    metric: str
    value: float
    low: float
    high: float
    baseline: float
    samples: int
    metrics: dict[str, Any]
    doubt: float | None = None
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    detail: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def severity(self) -> float:
        """How much of what the baseline leaves unknown is given away."""
        return max(0.0, (self.doubt or self.value) - self.baseline) / max(1 - self.baseline, 1e-9)

    @property
    def status(self) -> str:
        margin = min(NOTABLE, NOTABLE_SHARE * (1 - self.baseline))
        return "broken" if self.low > self.baseline + margin else "not broken"


def balanced_accuracy(right: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([right[labels == one].mean() for one in np.unique(labels)]))


class Listening:
    """The attacks of `study=inference` on one secret, with one training for many parties."""

    def __init__(
        self,
        secret: str,
        training: Training,
        parties: Sequence[int],
        steps: Steps,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.data, defense = training
        self.study = Inference(secret, 1, default_attacks(secret), defense, seed=seed)
        self.parties = list(parties)
        self.steps = steps
        self.device = device
        with seeded(0):
            widest = max(widths(self.model.build(self.data), self.data.train))
        tape = 4 * self.model.epochs_for(self.data) * len(self.data.train) * (widest + 1)
        self._together = max(1, TAPED_BYTES // tape)
        self._identity = identify(training, secret, seed, device.type)
        self._trial = lru_cache(1)(self._train)

    def leak(self, party: int) -> Leak:
        key = self.steps.key(self._identity, party)
        return Leak(**self.steps.kept(key, partial(self._measure, party)))

    def _train(self, group: tuple[int, ...]) -> Trial:
        study = self.study
        key = self.steps.key(self._identity, group)
        checkpoint = Checkpoint(cache.entry("checkpoints", key)) if key else None
        how = study.secret == "labels", study.seed, self.device, checkpoint
        with full_precision():
            trial = Trial(self.model, self.data, study.defense, group[0], *how, group[1:], False)
        if checkpoint:
            checkpoint.remove()
        return trial

    def _measure(self, party: int) -> dict[str, Any]:
        self.study.check(self.data, party)
        start = self.parties.index(party) // self._together * self._together
        trial = self._trial(tuple(self.parties[start : start + self._together])).of(party)
        record = self.study.measure(trial, self.model)
        labels = self.data.test.labels
        right = trial.test_scores().argmax(1) == labels
        found = self._labels(record) if self.study.secret == "labels" else _features(record)
        return found | {
            "party": self.data.clients[party].name,
            "metrics": record.metrics,
            "accuracy": right.mean(),
            "balanced_accuracy": balanced_accuracy(right, labels),
        }

    def _labels(self, record: Record) -> dict[str, Any]:
        metrics = record.metrics
        counts = np.bincount(self.data.train.labels)
        kind = "auc" if "leak_auc" in metrics else "accuracy"
        value = metrics[f"leak_{kind}"]
        rows = len(self.data.train)
        estimate = (
            auc_interval(value, *counts) if kind == "auc" else exact_share(value * rows, rows)
        )
        signs = [metrics.get(f"probe_{kind}", 0.0)]
        signs += [1 - record.tables["attacks"]["auc"].min()] if kind == "auc" else []
        doubt = max(signs)
        notes = []
        if doubt > value + NOTABLE:
            notes.append(
                f"These attacks may fall short: a reader that is given some help gets {doubt:.2f}."
            )
        if metrics["epsilon"] is not None:
            notes.append(f"Each label has differential privacy with ε = {metrics['epsilon']:g}.")
        return estimate._asdict() | {
            "metric": f"leak_{kind}",
            "baseline": metrics[f"leak_{kind}_baseline"],
            "samples": rows,
            "doubt": doubt if doubt > value + NOTABLE else None,
            "notes": notes,
        }


def _features(record: Record) -> dict[str, Any]:
    value = record.metrics["leak_r2"]
    low, _, high = sorted([value, *record.details["r2_interval"]])
    columns = record.tables["columns"].dropna(subset="r2")
    detail = ""
    if len(columns) > 1:
        worst = columns.nlargest(NAMED_COLUMNS, "r2")
        named = (f"{row.column} ({row.r2:.0%})" for row in worst.itertuples())
        detail = f"The most exposed columns are {', '.join(named)}."
    return {
        **{"metric": "leak_r2", "value": value, "low": low, "high": high},
        # A decoder that does worse than the mean is no baseline.
        "baseline": max(0.0, record.metrics["baseline_r2"]),
        "samples": record.details["scored_rows"],
        "detail": detail,
    }


ROWS = 128
BATCH_SIZE = 16


class Watching:
    """The attack of `study=leakage`. One run of it scores every party."""

    def __init__(
        self,
        training: Training,
        steps: Steps,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.data, self.defense = training
        self.rows = min(ROWS, len(self.data.train))
        self.seed = seed
        self.device = device
        key = steps.key(identify(training, "gradients", seed, device.type))
        self._found = steps.kept(key, self._watch)

    def _watch(self) -> dict[str, Any]:
        defended = self.defense.protects == "gradients"
        method: Any = self.defense if defended else GradientDefense()
        study = Leakage(
            self.rows, min(BATCH_SIZE, self.rows), defense=method, peer=False, seed=self.seed
        )
        record = study.run(self.model, self.data, self.device)
        exchange = Exchange([self.defense], seed=defenders_seed(self.seed)) if defended else None
        trained = self.model.federation(self.data, self.device, exchange)
        test = self.data.test
        batches = (take(test.features, rows, self.device) for rows in in_order(len(test)))
        right = torch.cat([trained(one).argmax(1) for one in batches]).cpu().numpy() == test.labels
        notes = list(record.details["findings"])
        if not defended and type(self.defense) is not TrainingDefense:
            notes.append("It is measured without the defence, which is meant for other messages.")
        return {
            "parties": record.tables["parties"].to_dict("records"),
            "exact_share": record.metrics.get("exact_share"),
            "anchored": record.metrics.get("anchored_cell_accuracy"),
            "accuracy": right.mean(),
            "balanced_accuracy": balanced_accuracy(right, test.labels),
            "notes": notes,
        }

    def leak(self, party: int) -> Leak:
        found = self._found
        own = self._found["parties"][party]
        if own["cell_accuracy"] is None:
            raise UserError(" ".join(["The attack did not apply.", *found["notes"]]))
        # The cells of a row fall together, so each row counts as one trial.
        estimate = exact_share(own["cell_accuracy"] * self.rows, self.rows)
        # Batch norm hides each column's offset, which a server may know from elsewhere.
        anchored = found["anchored"] or 0
        return Leak(
            *(own["party"], "cell_accuracy", *estimate, own["baseline_cell_accuracy"], self.rows),
            doubt=anchored if anchored > estimate.value + NOTABLE else None,
            metrics=own | {"exact_share": found["exact_share"]},
            **{name: found[name] for name in ("accuracy", "balanced_accuracy", "notes")},
        )


def observer(
    check: str, training: Training, parties: Sequence[int], *setting: Any
) -> Watching | Listening:
    """What measures this check's leak for each of the parties."""
    if check == "gradients":
        return Watching(training, *setting)
    return Listening(check, training, parties, *setting)
