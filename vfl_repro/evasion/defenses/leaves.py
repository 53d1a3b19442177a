"""The fix for trees: the splits stay, and the leaves are fitted again against the worst case.

In each tree the corrupted clients pick the worst leaf that they can reach, so the worst margin is
a sum of minima of leaves, and the loss is convex (Andriushchenko and Hein 2019). Fitting it caps
how far their splits can move a row's score, where it can, at the lead that the other splits give.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.hardening import BoxTraining
from vfl_repro.evasion.exact.room import Reached, Room, reach
from vfl_repro.evasion.settings import RobustLeavesSettings
from vfl_repro.federation.decision import Decision
from vfl_repro.federation.defense import Stage, TrainingDefense
from vfl_repro.federation.own.validator import Frozen
from vfl_repro.models.trees.ensemble import LEAF, Ensemble
from vfl_repro.models.trees.subject import training_columns
from vfl_repro.models.trees.top import trees_of
from vfl_repro.support import cache
from vfl_repro.support.identity import code_identity
from vfl_repro.support.progress import check_time

DRAWS = 4  # coalitions in each step, each with its own rows
DRAWN_ROWS = 64
MOST_REACHED = 2**19  # leaves times rows in one draw, which bounds its memory
MOST_ROWS = 50_000


class RobustLeaves(RobustLeavesSettings, BoxTraining):
    """Fits the leaves of trees again, so that the corrupted clients' splits move the score little.

    Args:
        clean: The share of the loss that keeps the scores as they were. The rest is the worst
            case's, in which each class counts alike, or as a threshold implies.
        steps: Of Adam.
        learning_rate: At the start, for 100 trees. It falls to 0.
        reach: The threat to fit for. None is the run's, and "features" is fitted as "any".
        beta: The bound to fit for. None is the run's.
        corrupt: The number of clients to withstand. None is the threat's.
    """

    def clash_with(self, other: TrainingDefense) -> str | None:
        return None if other.stage is Stage.PARTIES else "one is for trees, and one for networks"

    def threat_in_words(self) -> str:
        if self.beta is None:
            return " that may answer their splits as they like"
        return f" with β={self.beta:g} of each value's range"

    def refitted(self, frozen: Frozen) -> Frozen:
        """The model with new leaves, which no library has."""
        trees = trees_of(frozen.top)
        if trees is None:
            raise UserError("defense=robust_leaves is for trees. Use certified_training.")
        if frozen.training is None or frozen.training_labels is None:
            raise UserError(
                "This defence trains the model. Pass training_features and training_labels."
            )
        trees = trees.at(frozen.decision)
        chosen = np.random.default_rng(0).permutation(len(frozen.training_labels))[:MOST_ROWS]
        parts = training_columns(frozen, chosen)
        labels = frozen.training_labels[chosen]
        key = cache.digest(vars(self), trees.ensemble, parts, labels, code_identity([__name__]))
        fit = _Fitting(self, trees.ensemble, parts, labels).run
        leaves = cache.cached_arrays("weights", key, fit)
        ensemble = replace(
            trees.ensemble,
            value=leaves["value"],
            base=leaves["base"],
            outputs="logits",
            precision=Ensemble.precision,
        )
        top = replace(trees, ensemble=ensemble, library=None)
        return replace(frozen, top=top, outputs="logits", deployed=None)


class _Fitting:
    """`parts` are each client's columns of the training rows."""

    def __init__(
        self, defense: RobustLeaves, ensemble: Ensemble, parts: list[np.ndarray], labels: np.ndarray
    ) -> None:
        self.defense = defense
        self.ensemble = ensemble
        self.rows = np.hstack(parts)
        self.owner = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        self.labels = labels
        self.spans = np.fmax.reduce(self.rows) - np.fmin.reduce(self.rows)
        self.generator = np.random.default_rng(0)
        self.decision = defense.decision
        value, base = _as_logits(ensemble, self.decision)
        self.value = nn.Parameter(torch.tensor(value))
        self.base = nn.Parameter(torch.tensor(base))
        self.class_weights = self.decision.class_weights(self.value.detach())
        if self.class_weights is not None:
            self.class_weights /= self.class_weights[labels].mean()

    @torch.enable_grad()
    def run(self) -> cache.Arrays:
        defense = self.defense
        ensemble = self.ensemble
        scores = ensemble.scores(self.rows)
        chances = softmax(scores, axis=1) if ensemble.outputs == "logits" else scores
        # A decision that is wrong anyway is not worth protecting.
        is_right = self.decision.of_array(scores, ensemble.outputs) == self.labels
        counts = np.bincount(self.labels, minlength=ensemble.classes)
        weights = is_right * len(is_right) / (ensemble.classes * counts[self.labels])
        if self.class_weights is not None:
            weights = is_right * self.class_weights.numpy()[self.labels]
        size = int(np.clip(MOST_REACHED // (ensemble.column == LEAF).sum(), 4, DRAWN_ROWS))

        rate = defense.learning_rate * 100 / len(ensemble.roots)
        optimizer = torch.optim.Adam([self.value], lr=rate)
        optimizer.add_param_group({"params": [self.base], "lr": defense.learning_rate})
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, defense.steps)
        for _ in range(defense.steps):
            check_time()
            optimizer.zero_grad()
            for rows in self.generator.integers(len(self.rows), size=(DRAWS, size)):
                clean = self._clean_loss(rows, chances[rows])
                worst = self._worst_loss(rows, chances[rows]) * torch.tensor(weights[rows])
                torch.lerp(worst.mean(), clean, defense.clean).backward()
            optimizer.step()
            schedule.step()
        return {"value": self.value.detach().numpy(), "base": self.base.detach().numpy()}

    def _scores(self, leaves: np.ndarray) -> Tensor:
        sums = nn.functional.embedding_bag(torch.tensor(leaves), self.value, mode="sum")
        return self.decision.shifted(self.base + sums)

    def _clean_loss(self, rows: np.ndarray, chances: np.ndarray) -> Tensor:
        scores = self._scores(self.ensemble.leaves(self.rows[rows]))
        return nn.functional.cross_entropy(scores, torch.tensor(chances), self.class_weights)

    def _worst_loss(self, rows: np.ndarray, chances: np.ndarray) -> Tensor:
        """For each row against one other class, which is drawn the oftener the likelier it is."""
        labels = self.labels[rows]
        everyone = np.arange(len(rows))
        draws = np.log(chances + 0.01) + self.generator.gumbel(size=chances.shape)
        draws[everyone, labels] = -np.inf
        rivals = draws.argmax(1)
        reached = reach(self.ensemble, self._room(rows))
        scores = self._scores(_worst(reached, self.value.detach().numpy(), labels, rivals))
        return nn.functional.softplus(scores[everyone, rivals] - scores[everyone, labels])

    def _room(self, rows: np.ndarray) -> Room:
        defense = self.defense
        members = self.generator.permutation(defense.clients)[: defense.corrupt]
        columns = np.isin(self.owner, members)
        room = Room.closed(self.rows[rows])
        if defense.beta is None:
            room.answered[columns] = True
        else:
            step = defense.beta * self.spans[columns]
            room.low[:, columns] = room.clean[:, columns] - step
            room.high[:, columns] = room.clean[:, columns] + step
        return room


def _as_logits(ensemble: Ensemble, decision: Decision) -> tuple[np.ndarray, np.ndarray]:
    """Leaves and base that decide alike. A forest's are right for probabilities near the border."""
    if ensemble.outputs == "logits":
        return ensemble.value, ensemble.base
    border = decision.threshold or 0.5
    gain = 1 / (2 * border * (1 - border))
    is_positive = np.arange(ensemble.classes) == decision.positive
    offset = decision.log_odds - gain * (2 * border - 1)
    return gain * ensemble.value, gain * ensemble.base + offset * is_positive


def _worst(
    reached: Reached, value: np.ndarray, labels: np.ndarray, rivals: np.ndarray
) -> np.ndarray:
    """(rows, trees): of the leaves within reach, the one that favours the rival most."""
    starts = reached.starts.ravel()
    groups = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(reached.leaves)))
    rows = groups // reached.starts.shape[1]
    leads = value[reached.leaves, labels[rows]] - value[reached.leaves, rivals[rows]]
    is_worst = leads == np.minimum.reduceat(leads, starts)[groups]
    worst = np.zeros(len(starts), np.int64)
    worst[groups[is_worst]] = reached.leaves[is_worst]
    return worst.reshape(reached.starts.shape)
