"""What an audit hands to a check, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from vfl_repro.data.recording import Recording
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.records.doubts import Doubt

T = TypeVar("T")

NOTABLE = 0.03  # above the baseline
WIDEST = 0.1  # by which a figure's interval may reach above it
NOTABLE_SHARE = 0.1  # of what a high baseline leaves unknown


@dataclass(frozen=True)
class Examination:
    """One model under one defence, which a check measures for each party in turn.

    Args:
        subject: The architecture and its data.
        defense: What to train under. It may be one that changes nothing.
        parties: All that will be measured, numbered from 0.
        seed: The audit's.
        key: A hash of all these, or None if they cannot be identified.
        recording: The user's own training, to be measured in place of one here.
    """

    subject: Subject
    defense: TrainingDefense
    parties: Sequence[int]
    seed: int
    key: str | None = None
    recording: Recording | None = None
    _shared: dict[object, Any] = field(default_factory=dict)

    def shared(self, name: object, work: Callable[[], T]) -> T:
        """The result of `work`, which is done once for parties that ask in a row."""
        if name not in self._shared:
            self._shared.clear()
            self._shared[name] = work()
        return self._shared[name]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a check measured for one party. Its figures are shares, and higher is worse.

    Args:
        metric: The name of the main figure.
        value: That figure.
        low, high: The ends of its 95% interval.
        baseline: What the figure is without the threat. It is broken if `low` is clearly above.
        samples: How many samples it was measured on.
        metrics: The check's other declared metrics.
        doubts: Why some of these may read too safe. Each withholds the metrics that it names.
        accuracy, balanced_accuracy: Of the model that was trained, from which a fix's cost follows.
        notes: Sentences for the page.
        notable: By how much `low` must exceed the baseline.
        of_given_weights: Whether it is of the user's own weights, and not of a fresh training.
        party: Its name, which the audit fills in.
    """

    metric: str
    value: float
    low: float
    high: float
    baseline: float
    samples: int
    metrics: dict[str, Any] = field(default_factory=dict)
    doubts: Sequence[Doubt] = ()
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    notes: list[str] = field(default_factory=list)
    notable: float = NOTABLE
    of_given_weights: bool = False
    party: str = ""

    @property
    def is_doubted(self) -> bool:
        return any(self.metric in doubt.metrics for doubt in self.doubts)

    @property
    def at_worst(self) -> float:
        """The figure, or the highest that a doubt suspects."""
        doubts = [doubt for doubt in self.doubts if self.metric in doubt.metrics]
        return max([self.value, *(doubt.suspected or 0 for doubt in doubts)])

    @property
    def severity(self) -> float:
        """How much of what the baseline leaves unknown may be given away."""
        return max(0.0, self.at_worst - self.baseline) / max(1 - self.baseline, 1e-9)

    @property
    def status(self) -> str:
        margin = min(self.notable, NOTABLE_SHARE * (1 - self.baseline))
        if self.low > self.baseline + margin:
            return "broken"
        return "not tested" if self.is_doubted else "not broken"


def balanced_accuracy(right: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([right[labels == label].mean() for label in np.unique(labels)]))
