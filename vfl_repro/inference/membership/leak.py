"""Measures what a model's predictions say of who was in its training set.

The attacker knows the rows, their labels and how the model was trained. It trains reference models
on halves of those rows, which are drawn without regard to membership.
"""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from vfl_repro.analysis.statistics import auc_interval
from vfl_repro.data.splits import number_shares, rows_of, stacked, stratified_order
from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import in_order, take
from vfl_repro.federation.check import WIDEST, balanced_accuracy
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.subject import OwnSubject
from vfl_repro.federation.subject import Subject, deploy, noise_of
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.labels.leak import utility
from vfl_repro.inference.membership.attack import FALSE_POSITIVES, FEWEST_OUTSIDERS, Ranking, rmia
from vfl_repro.records.doubts import FEW_SAMPLES, NO_SIGNAL, Doubt, withhold
from vfl_repro.records.record import Record
from vfl_repro.support.randomness import numpy_stream, stream_seed
from vfl_repro.support.runtime import full_precision

NOTABLE_RATE = 0.01  # above the control, so about twice what guessing gets
UNKNOWN_MEMBERS = "unknown_members"  # a kind of doubt
RATES = ("leak_tpr", "baseline_tpr")
UPPER_BOUNDS = (*RATES, "leak_tpr_high", "leak_auc")
CURVE = np.geomspace(0.001, 1, 31).round(5)  # the false positive rates of the table `roc`


@dataclass(frozen=True)
class _Trained:
    """A federation with the exchange through which it predicts, defence included."""

    federation: Federation
    exchange: Exchange

    @torch.no_grad()
    def scores(self, rows: Split) -> np.ndarray:
        """(rows, classes) log-probabilities."""
        device = self.federation.device
        with full_precision(), self.exchange.predicting(self.federation, "membership"):
            batches = (take(rows.features, some, device) for some in in_order(len(rows)))
            logits = torch.cat(list(map(self.federation, batches)))
        if logits.isnan().any():
            raise UserError("The model returned NaN. Check its weights and the features.")
        return logits.cpu().double().nan_to_num(neginf=-1e4, posinf=1e4).log_softmax(1).numpy()

    def confidence(self, rows: Split) -> np.ndarray:
        """The log-probability of each row's true class."""
        return self.scores(rows)[np.arange(len(rows)), rows.labels]


class Membership:
    """One measurement. A user's own weights are attacked as they are, unless there is a defence.

    Args:
        subject: The model and its data.
        defense: What the model and the references are trained under. It may change nothing.
        seed: Draws the halves, the references' weights and the defence's noise.
    """

    def __init__(self, subject: Subject, defense: TrainingDefense, seed: int) -> None:
        self.subject = subject
        self.defense = defense
        self.seed = seed
        self.data = subject.data
        self.model = defense.scheduled(subject.fresh(), self.data)
        self._confidences: list[np.ndarray] = []  # of the references so far
        self.is_defended = type(defense) is not TrainingDefense
        # `audit_inference` is given an architecture and one set of rows, and no trained model.
        is_deployed = subject.has_weights and subject.frozen().training is not None
        self.of_given_weights = is_deployed and not self.is_defended
        self._has_given_rows = is_deployed and isinstance(subject, OwnSubject)

    @cached_property
    def rows(self) -> tuple[Split, Split]:
        """The members, and the outsiders: rows that no training saw, and that chose no epoch."""
        data = self.data
        members = data.train
        if self._has_given_rows:
            if self.of_given_weights:  # which learnt from all the rows that `data` splits anew
                members = stacked(data.train, data.validation, data.test)
            outsiders = self.subject.test_rows()
        elif self.of_given_weights:
            outsiders = data.test
        elif self.model.select_on == "last" or self.defense.keeps_last_epoch:
            outsiders = stacked(data.validation, data.test)
        else:
            outsiders = data.validation if self.model.select_on == "test" else data.test
        # A copy of a member would count as a false positive, and so hide the leak.
        numbers = number_shares(stacked(members, outsiders).features)
        is_copy = np.isin(numbers[len(members) :], numbers[: len(members)])
        return members, rows_of(outsiders, np.flatnonzero(~is_copy))

    def doubt_on_rows(self) -> Doubt | None:
        """Known before any training."""
        outsiders = len(self.rows[1])
        if outsiders >= FEWEST_OUTSIDERS:
            return None
        text = (
            f"There are {outsiders} held-out rows that differ from the training rows, and it takes "
            f"{FEWEST_OUTSIDERS} to measure {FALSE_POSITIVES:.0%} false positives. Use more rows."
        )
        return Doubt(FEW_SAMPLES, text, RATES)

    def run(self, pairs: int) -> Record:
        """With so many pairs of references. A later call with more trains only the new ones."""
        members, outsiders = self.rows
        if not len(outsiders):
            raise UserError(
                "Every test row repeats the features of a training row, so there is nothing to "
                "tell the members from. Give test rows that the model was not trained on."
            )
        pool = stacked(members, outsiders)
        is_member = np.arange(len(pool)) < len(members)
        started = time.perf_counter()
        target = self._target
        trained = time.perf_counter()
        confidence = target.confidence(pool)
        references = self._references(pool, pairs)

        def ranking(scores: np.ndarray) -> Ranking:
            return Ranking(scores, is_member, numpy_stream(self.seed, "ties"))

        attacks = {"rmia": ranking(rmia(confidence, references)), "loss": ranking(confidence)}
        # The same attack on a model that knows nothing of who is a member.
        controls = [ranking(rmia(reference, references)) for reference in references]
        counts = range(1, pairs + 1)
        rates = [ranking(rmia(confidence, references[: 2 * n])).true_positives() for n in counts]
        record = self._record(attacks, controls, pd.DataFrame({"round": counts, "rmia_tpr": rates}))
        self._add_utility(record, target)
        record.metrics["training_seconds"] = trained - started
        record.metrics["attack_seconds"] = time.perf_counter() - trained
        withhold(record, self._doubts(record, ranking(references.mean(0))))
        return record

    @cached_property
    def _target(self) -> _Trained:
        if not self.of_given_weights:
            return self._train(self.model, self.data, self.seed)
        given = self.subject.starting_point()
        assert isinstance(given, Federation)
        return _Trained(given.to(self.subject.device).eval(), Exchange())

    def _train(self, model: TrainedModel, data: VerticalData, seed: int) -> _Trained:
        defense = copy.deepcopy(self.defense)  # a training may leave its layers in it
        exchange = Exchange([defense], seed=noise_of(defense, model, data, seed))
        # Without an exchange, the weights are those that the other studies have stored.
        federation = model.federation(
            data, self.subject.device, exchange if self.is_defended else None
        )
        deploy(federation, defense, data.train)
        return _Trained(federation, exchange)

    def _references(self, pool: Split, pairs: int) -> np.ndarray:
        """(models, rows): their confidence. Each row is in the training of one of each pair."""
        found = self._confidences
        for pair in range(len(found) // 2, pairs):
            order = stratified_order(pool.labels, stream_seed(self.seed, "halves", pair) % 2**32)
            for side, half in enumerate(np.array_split(order, 2)):
                model = copy.copy(self.model)
                model.seed = stream_seed(self.seed, "reference", pair, side) % 2**31
                data = replace(self.data, train=rows_of(pool, half))
                found.append(self._train(model, data, model.seed).confidence(pool))
        return np.array(found[: 2 * pairs])

    def _record(
        self, attacks: Mapping[str, Ranking], controls: list[Ranking], by_pairs: pd.DataFrame
    ) -> Record:
        table = pd.DataFrame(
            [(name, *ranking.estimate(), ranking.auc) for name, ranking in attacks.items()],
            columns=["attack", "tpr", "tpr_low", "tpr_high", "auc"],
        )
        strongest = table.loc[table["tpr"].idxmax()]
        metrics = {
            "leak_tpr": strongest["tpr"],
            "leak_tpr_low": strongest["tpr_low"],
            "leak_tpr_high": table["tpr_high"].max(),
            "baseline_tpr": np.mean([control.true_positives() for control in controls]),
            "leak_auc": table["auc"].max(),
            "leak_auc_baseline": np.mean([control.auc for control in controls]),
            "strongest_attack": strongest["attack"],
        }
        roc = pd.DataFrame({"fpr": CURVE})
        for name, ranking in attacks.items():
            roc[f"{name}_tpr"] = roc["fpr"].map(ranking.true_positives)
        roc["control_tpr"] = np.mean([roc["fpr"].map(c.true_positives) for c in controls], axis=0)
        members, outsiders = self.rows
        whose = ["This is of your own weights."] if self.of_given_weights else self.model.notes()
        return Record(
            "inference",
            metrics,
            by_pairs,
            notes=[*self.defense.notes, *self.data.notes, *whose],
            data_checksum=self.data.checksum,
            device=str(self.subject.device),
            details={
                "secret": "membership",
                "members": len(members),
                "outsiders": len(outsiders),
                "control_tpr": metrics["baseline_tpr"],
                "as_deployed": self.of_given_weights,
            },
            tables={"attacks": table, "roc": roc},
        )

    def _add_utility(self, record: Record, target: _Trained) -> None:
        members, outsiders = self.rows
        test = outsiders if self._has_given_rows else self.data.test
        scores = target.scores(test)
        decide = self.subject.decision.of_array
        metrics, cautions = utility(scores, test.labels, members.labels)
        record.metrics |= metrics
        record.metrics["balanced_accuracy"] = balanced_accuracy(
            decide(scores) == test.labels, test.labels
        )
        is_right = decide(target.scores(members)) == members.labels
        record.metrics["training_accuracy"] = is_right.mean()
        record.notes += cautions
        record.details["findings"] = cautions

    def _doubts(self, record: Record, by_references: Ranking) -> list[Doubt]:
        """`by_references` ranks the rows by the references' confidence alone."""
        if doubt := self.doubt_on_rows():
            return [doubt]
        doubts = []
        known = auc_interval(by_references.auc, by_references.members, by_references.outsiders)
        if getattr(self.model, "kept", None) and known.low > 0.5:
            text = (
                "The reference models fit the members better too, which hides the leak. They keep "
                "weights of yours that are frozen or have no reset_parameters. Let those train."
            )
            doubts.append(Doubt(NO_SIGNAL, text, UPPER_BOUNDS))
        metrics = record.metrics
        if metrics["leak_tpr_low"] > metrics["baseline_tpr"] + NOTABLE_RATE:
            return doubts
        if self.subject.has_weights and self.defense.protects == "decisions":
            text = (
                "No leak shows after a fresh training, but this defence starts from your weights, "
                "which may remember more. Export the defended model, and audit that."
            )
            doubts.append(Doubt(NO_SIGNAL, text, UPPER_BOUNDS))
        high = metrics["leak_tpr_high"]
        if high - metrics["leak_tpr"] > WIDEST:
            text = f"There are too few rows to tell: leak_tpr may be {high:.2f}. Use more rows."
            doubts.append(Doubt(FEW_SAMPLES, text, RATES, high))
        if self.of_given_weights and not self._has_given_rows:
            text = (
                "No leak shows, but model.weights may have been trained on other rows than this "
                "dataset's training split. Pass its own to audit_federation as training_features."
            )
            doubts.append(Doubt(UNKNOWN_MEMBERS, text, UPPER_BOUNDS))
        return doubts
