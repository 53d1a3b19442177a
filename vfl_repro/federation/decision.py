"""How a model's scores become its decision: the highest class, or one class at a threshold."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.positives import class_named, rare_class
from vfl_repro.errors import UserError

LEAST_LEAD = 1e-5  # of the class that is decided, so that no rounding makes it a tie
ROUNDING = 8 * 2.0**-24  # of a probability in float32, relative to its size


@dataclass(frozen=True)
class Decision:
    """A row is of the class `positive` if its probability is at least `threshold`.

    Any other row is of the highest of the other classes. The probabilities of logits are their
    softmax, and a lone output is that of the second of two classes.

    Args:
        positive: The class that the model is there to catch, if there is one.
        threshold: With None the highest class wins, and `positive` only names it in reports.
    """

    positive: int | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        is_class = type(self.positive) is int and self.positive >= 0
        is_share = isinstance(self.threshold, float) and 0 < self.threshold < 1
        if self.threshold is not None and not (is_class and is_share):
            raise UserError(f"{self} is not valid. It needs a class, and a threshold in (0, 1).")

    @property
    def log_odds(self) -> float:
        """By how much the positive's logit must lead all the others together."""
        return 0.0 if self.threshold is None else math.log(self.threshold / (1 - self.threshold))

    @property
    def rounding(self) -> float:
        """How far the rounding of a probability at the threshold can move its log-odds."""
        return 0.0 if self.threshold is None else ROUNDING / (1 - self.threshold)

    def flags(self, values: Tensor, outputs: str = "logits") -> Tensor:
        """For each row of a model's (rows, outputs) values, whether it reaches the threshold."""
        assert self.positive is not None
        assert self.threshold is not None
        if values.shape[1] > 1:
            chances = values.softmax(1) if outputs == "logits" else values
            return chances[:, self.positive] >= self.threshold
        second = values[:, 0].sigmoid() if outputs == "logits" else values[:, 0]
        return (second if self.positive else 1 - second) >= self.threshold

    def classes(self, values: Tensor, outputs: str = "logits") -> Tensor:
        """The decision on each row of a model's (rows, outputs) values."""
        if self.threshold is None:
            if values.shape[1] > 1:
                return values.argmax(1)
            return (values[:, 0] > (0 if outputs == "logits" else 0.5)).long()
        assert self.positive is not None
        flagged = self.flags(values, outputs)
        if values.shape[1] <= 2:
            return torch.where(flagged, self.positive, 1 - self.positive)
        others = values.masked_fill(self._is_positive(values), -torch.inf)
        return torch.where(flagged, self.positive, others.argmax(1))

    def of_array(self, values: np.ndarray, outputs: str = "logits") -> np.ndarray:
        """As `classes`."""
        return self.classes(torch.tensor(values), outputs).numpy()

    def scores(self, log_probabilities: Tensor, flagged: Tensor) -> Tensor:
        """Log-probabilities whose highest is the decision, as every attack expects.

        The positive leads by as much as its log-odds exceed the threshold's. Where that is a
        matter of rounding, `flagged` settles it.
        """
        is_positive = self._is_positive(log_probabilities)
        others = log_probabilities.masked_fill(is_positive, -torch.inf)
        lead = log_probabilities[:, self.positive] - others.logsumexp(1) - self.log_odds
        plain = lead.detach()
        settled = torch.where(flagged, plain.clamp(min=LEAST_LEAD), plain.clamp(max=-LEAST_LEAD))
        lead = settled + (lead - plain)  # with the slope that it had
        others = others - others.amax(1, keepdim=True)
        return torch.where(is_positive, lead.unsqueeze(1), others).log_softmax(1)

    def shifted(self, logits: Tensor) -> Tensor:
        """(rows, classes) logits, with the positive's measured from the threshold."""
        if self.threshold is None:
            return logits
        return logits - self.log_odds * self._is_positive(logits)

    def class_weights(self, logits: Tensor) -> Tensor | None:
        """The costs of errors at which this threshold is the best one. None if all are alike."""
        if self.threshold is None:
            return None
        is_positive = self._is_positive(logits)
        return torch.where(is_positive, 1 - self.threshold, self.threshold).to(logits)

    def _is_positive(self, values: Tensor) -> Tensor:
        """For each column."""
        assert self.positive is not None
        return torch.arange(values.shape[1], device=values.device) == self.positive

    def stored(self) -> dict[str, Any]:
        """The arguments that an export or evidence holds. Without a threshold there are none."""
        return {} if self.threshold is None else asdict(self)

    def described(self, class_names: Sequence[str]) -> dict[str, Any]:
        """As a record holds it."""
        name = None if self.positive is None else str(class_names[self.positive])
        return {"positive": name, "threshold": self.threshold}


HIGHEST = Decision()
STORED = "vfl_repro_decision"  # the attribute in which the top of a loaded export holds its own


def stored_in(top: object) -> Decision:
    """The decision of a top that `load_model` gave."""
    stored = getattr(top, STORED, None)
    return stored if isinstance(stored, Decision) else HIGHEST


def settle(
    positive: object,
    threshold: float | None,
    *,
    class_names: Sequence[str],
    labels: np.ndarray,
    stored: Decision = HIGHEST,
) -> Decision:
    """From the settings of these names, and what an exported model has `stored`."""
    named = None if positive is None else class_named(positive, class_names)
    if stored.threshold is not None:
        if threshold is None and named not in (None, stored.positive):
            name = stored.described(class_names)["positive"]
            raise UserError(
                f"The exported model flags {name!r} at the threshold {stored.threshold:g}, and "
                f"positive={positive} is another class. Leave it out, or give its threshold too."
            )
        named = stored.positive if named is None else named
        threshold = threshold or stored.threshold
    chosen = rare_class(labels) if named is None else named
    if chosen is None and threshold is not None:
        raise UserError(
            f"threshold={threshold:g} needs the class whose probability it is for, and none is "
            f"rare. Name it, as in positive={class_names[-1]}."
        )
    return Decision(chosen, None if threshold is None else float(threshold))
