"""How many decisions fall under one threat, from a sample that grows while that is unclear.

The sample grows only to sizes that are fixed beforehand, and each size gets an equal part of the
5% chance of a miss. So the intervals hold whenever and for whatever reason the sampling stops.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vfl_repro.analysis.statistics import Estimate, exact_share
from vfl_repro.auditing.scope import NOBODY_LEFT, Scope
from vfl_repro.auditing.target import BROKEN, PROVED, UNDECIDED, Target
from vfl_repro.data.positives import is_uneven
from vfl_repro.errors import UserError
from vfl_repro.evasion.directions import (
    FEWEST_POSITIVES,
    OF_ATTACKED_POSITIVES,
    doubts_on_positives,
    without_attack,
)
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.doubts import FEW_SAMPLES, Doubt

FIRST_LOOK = 200  # samples
GROWTH = 3  # from one look to the next
LEAST_GROWTH = 1.5  # a look that the whole pool exceeds by less takes all of it
MISS = 0.05  # the chance that an interval misses
STANDING = (UNDECIDED, PROVED)


def look_sizes(most: int) -> list[int]:
    """How many samples have been attacked after each look."""
    sizes = [FIRST_LOOK]
    while LEAST_GROWTH * sizes[-1] < most:
        sizes.append(GROWTH * sizes[-1])
    return [*sizes[:-1], most]


class Surveys(dict[Threat, "Survey"]):
    """Of one model. A survey is made when it is first asked for."""

    def __init__(self, target: Target, scope: Scope, pool: int) -> None:
        self.target = target
        self.scope = scope
        self.pool = pool

    def __missing__(self, threat: Threat) -> "Survey":
        parties = self.scope.attackers(threat)
        if threat.corrupt > 1:
            parts = [replace(threat, corrupt=threat.corrupt - 1)]
        elif len(parties) > 1:
            parts = [self.scope.among(threat, [party]) for party in parties]
        else:
            parts = []
        self[threat] = Survey(self.target, threat, self.pool, [self[part] for part in parts])
        if not parties:
            self[threat].leave_unattacked()
        return self[threat]


class Survey:
    """What is known so far of one model's correct decisions under one threat.

    Attributes:
        parts: The single parties of "any one", or the next smaller coalition of a larger one.
        positive: The class that the model is there to catch, if there is one.
        outcomes: One for each test sample, and 0 where it is wrong or not yet attacked.
        looks: How many of the `sizes` have been reached.
        gaps: Notes on what could not be run, as the keys of a dict, which keeps their order.
        failure: Why nothing more can be measured, if so.
        all_proved: Whether every correct decision is proved, also those beyond the sample.
    """

    def __init__(self, target: Target, threat: Threat, pool: int, parts: list["Survey"]) -> None:
        self.target = target
        self.threat = threat
        self.parts = parts
        self.correct = target.correct(threat)
        self.labels = target.labels
        self.positive = target.victim.decision.positive
        self.sizes = look_sizes(min(pool, len(self.correct)))
        self.looks = 0
        self.outcomes = np.zeros(len(self.labels), np.int8)
        self.gaps: dict[str, None] = {}
        self.failure = None if len(self.correct) else "The model gets no test sample right."
        self.all_proved = False
        self._has_bounds = True
        self._doubts: list[Doubt] = []

    @property
    def can_grow(self) -> bool:
        return not self.failure and self.looks < len(self.sizes)

    def leave_unattacked(self) -> None:
        """For a threat without an attacker, under which every correct decision stands."""
        self.outcomes[self.correct] = PROVED
        self.looks = len(self.sizes)
        self.all_proved = True
        self.gaps[NOBODY_LEFT] = None

    def grow(self) -> None:
        """Take the next look. One that is stopped halfway counts for nothing."""
        for part in self.parts:
            while part.can_grow and part.looks <= self.looks:
                part.grow()
            self.failure = self.failure or part.failure
        if self.failure:
            return
        rows = self._sample(self.sizes[self.looks])
        rows = rows[self.outcomes[rows] == 0]
        try:
            outcomes, found = self._attack(rows)
            self.all_proved = self._all_proved(rows, outcomes)
        except UserError as error:
            self.failure = str(error)
            return
        self.outcomes[rows] = outcomes
        self.looks += 1
        self._doubts += found.get("doubts", ())
        self._has_bounds &= found.get("provable", all(part._has_bounds for part in self.parts))
        inherited = [gap for part in self.parts for gap in part.gaps]
        self.gaps |= dict.fromkeys([*inherited, *found.get("gaps", ())])

    @property
    def _is_made_of_parts(self) -> bool:
        return bool(self.parts) and self.threat.corrupt == 1

    def _all_proved(self, rows: np.ndarray, outcomes: np.ndarray) -> bool:
        """Given the `outcomes` of the newest `rows`."""
        known = self.outcomes.copy()
        known[rows] = outcomes
        if self.target.choosing or np.isin(known, (BROKEN, UNDECIDED)).any():
            return False
        rest = self.correct[known[self.correct] == 0]
        if self.all_proved or not len(rest):
            return True
        if self._is_made_of_parts:
            return all(part.all_proved for part in self.parts)
        return self.target.proves_all(self.threat, rest)

    def _attack(self, rows: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """The rows' outcomes, and what the target found beyond what the parts had."""
        outcomes = np.full(len(rows), PROVED)
        for part in self.parts:  # the worst of them, since broken < undecided < proved
            outcomes = np.minimum(outcomes, part.outcomes[rows])
        left = outcomes != BROKEN
        if self._is_made_of_parts or not left.any():
            return outcomes, {}
        found = self.target.outcomes(self.threat, rows[left])
        outcomes[left] = found["outcomes"]
        return outcomes, found

    def _sample(self, size: int) -> np.ndarray:
        """The first correct samples, and more of rare classes, which count only for their class.

        After the first look, as many caught positives are attacked as decisions of any class.
        """
        chosen = np.arange(len(self.correct)) < size
        labels = self.labels[self.correct]
        if self.positive is not None and size > FIRST_LOOK:
            chosen[np.flatnonzero(labels == self.positive)[:size]] = True
        if is_uneven(self.labels):
            classes = np.unique(labels)
            for label in classes:
                chosen[np.flatnonzero(labels == label)[: size // (2 * len(classes))]] = True
        return self.correct[chosen]

    def attacked(self, label: int | None = None) -> np.ndarray:
        """The outcomes of a random sample of the correct decisions, or of one class's."""
        if label is not None:
            return self.outcomes[(self.labels == label) & (self.outcomes > 0)]
        size = self.sizes[self.looks - 1] if self.looks else 0
        return self.outcomes[self.correct[:size]]

    def share(self, *kinds: int, label: int | None = None, split: int = 1) -> Estimate:
        """Of the correct decisions. `split` intervals share this one's chance of a miss."""
        outcomes = self.attacked(label)
        count = int(np.isin(outcomes, kinds).sum())
        return exact_share(count, len(outcomes), MISS / len(self.sizes) / split)

    def accuracy(self, *kinds: int, label: int | None = None) -> Estimate:
        """The share of all decisions, or of one class's, that are right and end in these ways."""
        among = np.full(len(self.labels), True) if label is None else self.labels == label
        total = among.sum()
        right = among[self.correct].sum()
        outcomes = self.attacked(label)
        if len(outcomes) == right:
            return exact_share(np.isin(outcomes, kinds).sum(), total, MISS / len(self.sizes))
        clean = exact_share(right, total, MISS / len(self.sizes) / 2)
        share = self.share(*kinds, label=label, split=2)
        return Estimate(*np.multiply(clean, share).tolist())

    def balanced(self, *kinds: int) -> float:
        """The mean of `accuracy` over the classes."""
        by_class = [self.accuracy(*kinds, label=label).value for label in np.unique(self.labels)]
        return float(np.mean(by_class))

    def directions(self) -> dict[str, Estimate]:
        """By their metrics' names, the figures on the positives and the negatives that are known.

        The caller heeds the `doubts`. A share of no rows is NaN.
        """
        positive = self.positive
        if positive is None:
            return {}
        predictions = self.target.attacker(self.threat).predictions
        found = without_attack(predictions, self.labels, positive)
        if not self.looks:
            return found
        found["hidden_rate"] = self.share(BROKEN, label=positive)
        found["robust_recall"] = self.accuracy(*STANDING, label=positive)
        if self.target.victim.classes == 2:
            found["alarmed_rate"] = self.share(BROKEN, label=1 - positive)
        if self.provable:
            found["certified_recall"] = self.accuracy(PROVED, label=positive)
        return found

    @property
    def catches_nobody(self) -> bool:
        """Whether there is a positive class, and no row of it is decided rightly."""
        return self.positive is not None and self.positive not in self.labels[self.correct]

    @property
    def severity(self) -> float:
        """The share of the caught positives that is hidden.

        With too few of them to tell, it is at least the share of all decisions that flip.
        """
        hidden = self.share(BROKEN, label=self.positive).value
        if len(self.attacked(self.positive)) >= FEWEST_POSITIVES:
            return hidden
        return float(np.fmax(hidden, self.share(BROKEN).value))

    def doubts_on_positives(self, class_names: Sequence[str]) -> list[Doubt]:
        """Where too few are there, are caught or were attacked."""
        if self.positive is None:
            return []
        predictions = self.target.attacker(self.threat).predictions
        doubts = doubts_on_positives(predictions, self.labels, self.positive, class_names)
        count = len(self.attacked(self.positive))
        if self.looks and count < FEWEST_POSITIVES and not doubts:
            text = f"Only {count} caught positives were attacked, too few for a share. Raise pool."
            doubts.append(Doubt(FEW_SAMPLES, text, OF_ATTACKED_POSITIVES))
        return doubts

    @property
    def unclarity(self) -> float:
        """Half the width of the interval on the flipped share, or on the hidden one if wider.

        That of any other class counts half.
        """
        whole = self.share(BROKEN)
        widths = [whole.high - whole.low]
        if self.positive is not None and not self.target.choosing:
            caught = (self.labels[self.correct] == self.positive).sum()
            hidden = self.share(BROKEN, label=self.positive)
            if len(self.attacked(self.positive)) < caught:  # or more samples would not help
                widths.append(hidden.high - hidden.low)
        if is_uneven(self.labels):
            for label in np.unique(self.labels[self.correct]):
                share = self.share(BROKEN, label=label)
                widths.append((share.high - share.low) / 2)
        return max(widths) / 2

    @property
    def status(self) -> str:
        if (self.outcomes == BROKEN).any():
            return "broken"
        if self.failure or self.doubts or not self.looks or self.catches_nobody:
            return "not tested"
        return "proved safe" if self.all_proved else "not broken"

    @property
    def doubts(self) -> list[Doubt]:
        """Why the decisions that stand may be less safe than they look. Breaks stand."""
        doubts = [*self.target.unsound, *self._doubts]
        if self._is_made_of_parts:
            doubts += [doubt for part in self.parts for doubt in part.doubts]
        if not (self.outcomes == UNDECIDED).any():
            doubts = [doubt for doubt in doubts if "certified_accuracy" in doubt.metrics]
        if not np.isin(self.outcomes, STANDING).any():
            return []
        first_of_kind = {doubt.kind: doubt for doubt in reversed(doubts)}
        return list(first_of_kind.values())

    @property
    def provable(self) -> bool:
        doubted = any("certified_accuracy" in doubt.metrics for doubt in self.doubts)
        return self._has_bounds and not doubted

    @property
    def remarks(self) -> str:
        """What could not be measured or run, and the doubts."""
        doubts = [doubt.text for doubt in self.doubts]
        useless = "The model catches no positive." if self.catches_nobody else None
        return " ".join(filter(None, [self.failure, useless, *doubts, *self.gaps]))
