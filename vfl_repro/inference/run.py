"""One measurement from start to record. The command and the Python call both end up here."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vfl_repro.analysis.statistics import auc_interval
from vfl_repro.data.recording import Recording
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.check import NOTABLE, WIDEST
from vfl_repro.federation.defense import TrainingDefense, defense_for
from vfl_repro.federation.guarantees import Privacy, privacy_of_a_person, starts_fresh
from vfl_repro.federation.own.architecture import GivenWeights, OwnArchitecture
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.defenses.base import InferenceDefense
from vfl_repro.inference.features import leak as features
from vfl_repro.inference.features.attacks import Decoder, Inversion, UnSplit
from vfl_repro.inference.features.view import FeatureAttack
from vfl_repro.inference.labels import leak as labels
from vfl_repro.inference.labels.attacks import (
    Axes,
    Clusters,
    Completion,
    Direction,
    EmbeddingClusters,
    Embeddings,
    Mixture,
    Norm,
    Pursuit,
    SelfTraining,
    Sign,
)
from vfl_repro.inference.labels.leak import utility
from vfl_repro.inference.labels.view import LabelAttack
from vfl_repro.inference.recorded.belonging import belonging_of
from vfl_repro.inference.recorded.training import RecordedTraining
from vfl_repro.inference.study import RECORDED, RETRAINED, find_party
from vfl_repro.inference.trial import Leak, TapedTraining, Trial
from vfl_repro.records.doubts import BEATEN, FEW_SAMPLES, PARTLY_RECORDED, Doubt, withhold
from vfl_repro.records.record import Record
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.runtime import full_precision

HARMS = ("leak_", "unseen_", "completion_", "probe_")  # how the names of such metrics begin
DEFENSES = (
    "Against label inference use isotropic_noise, max_norm, marvell, label_dp or no_gradients; "
    "against feature inference embedding_noise, narrow or client_votes; against either "
    "distance_correlation, bottleneck, pruning or quantization; against membership inference "
    "early_stopping or weight_decay."
)


def default_attacks(secret: str) -> dict[str, Any]:
    """Those of the command, under the same names."""
    more = {"self_training": SelfTraining()} if secret == "labels" else {}
    return attacks_on_training(secret) | more


def attacks_on_training(secret: str) -> dict[str, Any]:
    """All that can raise the leak of the training rows."""
    if secret == "features":
        return {"decoder": Decoder(), "inversion": Inversion(), "unsplit": UnSplit()}
    return {
        "norm": Norm(1),
        "direction": Direction(1),
        "clusters": Clusters(1),
        "axes": Axes(1),
        "norm_across": Norm(),
        "direction_across": Direction(scale="batch"),
        "clusters_across": Clusters(),
        "weighted_clusters_across": Clusters(scale="batch"),
        "axes_across": Axes(),
        "pursuit": Pursuit(),
        "mixture": Mixture(),
        "sign": Sign(scale="batch"),
        "embeddings": Embeddings(),
        "embedding_clusters": EmbeddingClusters(),
        "completion": Completion(),
    }


def as_defense(defense: object, secret: str, name: str | None = None) -> TrainingDefense:
    refusal = (
        f"defense={name or type(defense).__name__} does not work with study=inference: it "
        f"belongs to another study. {DEFENSES}"
    )
    # Whatever hides the labels in training may also keep the model from learning them by heart.
    return defense_for("labels" if secret == "membership" else secret, defense, refusal)


@dataclass(frozen=True)
class Inference:
    """`party` is the curious client if the `secret` is the labels, and else the one spied on."""

    secret: str
    party: int | str
    attacks: Mapping[str, Any]
    defense: TrainingDefense
    known_rows: int | None = None
    scored_rows: int = 2000
    seed: int = 0

    def __post_init__(self) -> None:
        kind = LabelAttack if self.secret == "labels" else FeatureAttack
        group = f"{self.secret[:-1]}_attack"
        if not isinstance(self.attacks, Mapping) or not self.attacks:
            raise UserError(f"{group} names no attack. Leave it out to run them all.")
        for name, attack in self.attacks.items():
            if not isinstance(attack, kind):
                raise UserError(
                    f"{group}.{name} is no {kind.__name__}. Derive its class from that."
                )
            if name in ("epoch", "round", "baseline", "leak_auc", "leak_accuracy"):
                raise UserError(f"An attack cannot be called {name}. Give it another name.")

    def run(
        self,
        model: TrainedModel,
        data: VerticalData,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
    ) -> Record:
        party = find_party(self.party, data.clients)
        of_labels = self.secret == "labels"
        self.check(data, party)
        with full_precision():
            trial = TapedTraining(
                model,
                data,
                self.defense,
                party=party,
                gradients=of_labels,
                seed=self.seed,
                device=device,
                checkpoint=checkpoint,
            )
        return self.measure(trial, model)

    def or_as_deployed(self, record: Record, subject: Subject) -> Record:
        """`record`, or that of the user's own weights if they give clearly more features away.

        Fresh weights may hide what trained ones do not, as when raw units saturate them.
        """
        is_undefended = type(self.defense) in (TrainingDefense, InferenceDefense)
        if not (self.secret == "features" and subject.has_weights and is_undefended):
            return record
        to_beat = record.metrics["leak_r2"] + NOTABLE
        if to_beat >= 1:
            return record
        architecture = subject.fresh()
        assert isinstance(architecture, OwnArchitecture)
        deployed = self.run(GivenWeights.of(architecture), subject.data, subject.device)
        deployed.details["as_deployed"] = True
        return deployed if deployed.metrics["leak_r2"] > to_beat else record

    def check(self, data: VerticalData, party: int) -> None:
        """Refuse before the training what could not be scored after it."""
        if len(np.unique(data.train.labels)) < 2:
            raise UserError("The training rows are all of one class. Use data with two or more.")
        if self.secret == "features":
            features.RowCounts.of(data, party, self.known_rows, self.scored_rows)

    def measure(self, trial: TapedTraining, model: TrainedModel) -> Record:
        """Attack a finished training of `model`, for the trial's party."""
        leak = self._attack(trial)
        privacy, terms = self._privacy(trial.defense, model, trial.data)
        leak.metrics |= privacy
        leak.notes += terms
        return self._record(trial, leak, RETRAINED, model.notes())

    def on_recording(self, recording: Recording, subject: Subject) -> Record:
        belonging = belonging_of(recording, subject)
        party = find_party(self.party, belonging.data.clients)
        trial = RecordedTraining(belonging, party, self.secret == "labels", self.seed)
        return self.measure_recorded(trial)

    def measure_recorded(self, trial: RecordedTraining) -> Record:
        """Attack a user's own training, and withhold what its recording cannot vouch for."""
        self.check(trial.data, trial.party)
        leak = self._attack(trial)
        leak.metrics["epsilon"] = None
        leak.notes[:0] = trial.notes()
        if self.secret == "features":
            leak.metrics["attack_r2"] = leak.metrics["leak_r2"]
        record = self._record(trial, leak, RECORDED)
        leaks = [name for name, value in record.metrics.items() if _may_be_higher(name, value)]
        doubts = trial.doubts(leaks)
        if leak.lacking:
            names = " and ".join(leak.lacking)
            text = (
                f"Without the trained bottom, which a recording lacks, {names} could not run, and "
                "may find more. Give the model that the training ended with."
            )
            doubts.append(Doubt(PARTLY_RECORDED, text, leaks))
        withhold(record, doubts)
        return record

    def _attack(self, trial: Trial) -> Leak:
        """The leak, with the model's utility among its metrics."""
        data = trial.data
        with full_precision():
            started = time.perf_counter()
            if self.secret == "labels":
                leak = labels.measure(trial, self.attacks)
            else:
                rows = features.RowCounts.of(data, trial.party, self.known_rows, self.scored_rows)
                leak = features.measure(trial, self.attacks, rows)
            seconds = time.perf_counter() - started
            scores = trial.test_scores()
        if scores is not None:
            useful, cautions = utility(scores, data.test.labels, data.train.labels)
            leak.metrics |= useful
            leak.notes += cautions
        leak.metrics |= {"training_seconds": trial.seconds, "attack_seconds": seconds}
        leak.by_epoch.insert(0, "round", leak.by_epoch["epoch"] * trial.rounds_per_epoch)
        return leak

    def _record(
        self, trial: Trial, leak: Leak, source: str, model_notes: Sequence[str] = ()
    ) -> Record:
        data = trial.data
        about = {
            "secret": self.secret,
            "party": data.clients[trial.party].name,
            "findings": leak.notes,
            "leak_source": {self.secret: source},
        }
        record = Record(
            "inference",
            leak.metrics,
            leak.by_epoch,
            notes=[*leak.notes, *data.notes, *model_notes],
            data_checksum=data.checksum,
            device=str(trial.device),
            details=about | leak.details,
            tables=leak.tables,
            images=leak.images,
        )
        if self.secret == "labels":
            self._judge_label_attacks(record, np.bincount(data.train.labels))
        return record

    def _judge_label_attacks(self, record: Record, counts: np.ndarray) -> None:
        """What the attacks got counts as the leak only if nothing suggests that there is more."""
        kinds = [kind for kind in ("auc", "accuracy") if f"leak_{kind}" in record.metrics]
        for kind in kinds:
            record.metrics[f"attack_{kind}"] = record.metrics[f"leak_{kind}"]
        # A user who picks the attacks asks what those get, and not how much there is to get.
        if attacks_on_training("labels").keys() <= self.attacks.keys():
            withhold(record, _doubts_on_labels(record, kinds, counts))

    def _privacy(
        self, defense: TrainingDefense, model: TrainedModel, data: VerticalData
    ) -> Privacy:
        notes = list(defense.notes)
        if defense.protects not in (None, self.secret):
            notes.append(
                f"This defence is meant for the {defense.protects}, not the {self.secret}."
            )
        elif guarantee := defense.guarantee_for(self.secret):
            fresh_weights = starts_fresh(model, lambda: model.build(data))
            metrics, terms = privacy_of_a_person(guarantee, data.largest_group, fresh_weights)
            return metrics, [*notes, *terms]
        return {"epsilon": None}, notes


def _may_be_higher(metric: str, value: Any) -> bool:
    """Whether it is a leak that has room to grow. One that is total cannot read too safe."""
    if not metric.startswith(HARMS) or metric.endswith("_baseline") or value is None:
        return False
    return metric == "leak_psnr" or value < 1 - NOTABLE


def _doubts_on_labels(record: Record, kinds: list[str], counts: np.ndarray) -> list[Doubt]:
    """`kinds` are "auc" and "accuracy", the main one first, and `counts` the classes' rows."""
    leaks = [f"{form}_{kind}" for form in ("leak", "unseen") for kind in kinds]
    doubts = []
    for kind in kinds:
        found = record.metrics[f"leak_{kind}"]
        rivals = {
            "a reader that is taught half the labels": record.metrics.get(f"probe_{kind}", 0.0)
        }
        if kind == "auc":
            rivals["an attack that is told its sign"] = 1 - record.tables["attacks"]["auc"].min()
        if kind == kinds[0]:
            rivals["an attack on another epoch"] = record.rounds[f"leak_{kind}"].max()
        rival = max(rivals, key=rivals.__getitem__)
        if rivals[rival] > found + NOTABLE:
            name = "an AUC" if kind == "auc" else "an accuracy"
            text = (
                f"The attacks get {name} of {found:.2f}, but {rival} gets {rivals[rival]:.2f}, so "
                "a better attack may find more."
            )
            if kind == kinds[0]:
                doubts.append(Doubt(BEATEN, text, leaks, rivals[rival]))
            else:
                doubts.append(Doubt(BEATEN, text, [f"leak_{kind}", f"unseen_{kind}"]))
    if "auc" in kinds:
        estimate = auc_interval(record.metrics["leak_auc"], *counts)
        if estimate.high - estimate.value > WIDEST:
            text = (
                f"With {counts.min()} training rows of the rarer class, the AUC may be as high as "
                f"{estimate.high:.2f}. Use more rows."
            )
            doubts.append(Doubt(FEW_SAMPLES, text, leaks, estimate.high))
    return doubts
