"""study=inference: what leaks of the labels, of a client's features, or of who was trained on."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from vfl_repro.data.recording import read_recording
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.declaration import (
    Check,
    Context,
    Curve,
    Dashboard,
    Fix,
    Metric,
    Probes,
    Study,
)
from vfl_repro.records.record import Record
from vfl_repro.support.settings import Count, Name, Seed

if TYPE_CHECKING:
    from vfl_repro.federation.check import Examination, Finding
    from vfl_repro.federation.subject import Subject
    from vfl_repro.inference.run import Inference

REFERENCE_PAIRS = 4
# On which training a leak was measured: the user's own, or one here.
RECORDED = "recorded"
RETRAINED = "retrained"


def _leak(name: str, label: str = "", baseline: str | None = None, **more: Any) -> Metric:
    return Metric(name, label, worse="higher", baseline=baseline, **more)


MEMBERS_FOUND = _leak(
    "leak_tpr", "Leak: members found at 1% false positives", "baseline_tpr", compared=True
)
METRICS = (
    MEMBERS_FOUND,
    _leak("leak_tpr_low", "  the lower end of its 95% interval"),
    _leak("leak_tpr_high", "  the upper end"),
    Metric("baseline_tpr", "  by the control, which sees only the reference models", compared=True),
    _leak(
        "leak_auc",
        "Leak: AUC of the strongest attack that is told no secret",
        baseline="leak_auc_baseline",
        compared=True,
    ),
    Metric("leak_auc_baseline", "  without the federation's messages or answers"),
    _leak(
        "leak_accuracy",
        "Leak: share of labels inferred",
        baseline="leak_accuracy_baseline",
        compared=True,
    ),
    Metric("leak_accuracy_baseline", "  without the federation, or by the commonest class"),
    _leak("attack_auc", "What these attacks got, as an AUC"),
    _leak("attack_accuracy", "What these attacks got, as a share of the labels"),
    _leak("unseen_auc", "Leak on rows never trained on: AUC", "leak_auc_baseline"),
    _leak("unseen_accuracy", "Leak on rows never trained on: share", "leak_accuracy_baseline"),
    _leak("probe_auc", "AUC of a reader of the gradients that is taught half the labels"),
    _leak("completion_auc", "Model completion: AUC from a few known labels", "baseline_auc"),
    Metric("baseline_auc", "  from the same labels and the raw features"),
    _leak("completion_accuracy", "Model completion: accuracy", "baseline_accuracy"),
    Metric("baseline_accuracy", "  from the same labels and the raw features"),
    _leak("leak_r2", "Leak: mean R² of the strongest attack", "baseline_r2", compared=True),
    Metric("baseline_r2", "  without this party's embeddings", compared=True),
    _leak("attack_r2", "What these attacks got, as a mean R²"),
    _leak("leak_psnr", "Leak: median PSNR (dB)", "baseline_psnr", at_most=None),
    Metric("baseline_psnr", "  without this party's embeddings", at_most=None),
    _leak("leak_ssim", "Leak: mean SSIM", "baseline_ssim"),
    Metric("baseline_ssim", "  without this party's embeddings"),
    Metric("strongest_attack", "Strongest attack"),
    Metric("test_auc", "The model's test AUC", worse="lower", compared=True),
    Metric("clean_accuracy", "The model's test accuracy", worse="lower", compared=True),
    Metric("majority_accuracy", "  of always answering the commonest class"),
    Metric("training_accuracy", "The model's accuracy on its training rows"),
    Metric("balanced_accuracy", worse="lower"),
    Metric("probe_accuracy"),
    Metric("training_seconds", at_most=None),
    Metric("attack_seconds", at_most=None),
    _leak("epsilon", "ε over the whole training (n/a: no guarantee)", compared=True, at_most=None),
)
CURVES = (
    Curve("leak_auc", "Leak AUC", x="epoch", xlabel="Epoch"),
    Curve("leak_accuracy", "Share of labels inferred", x="epoch", xlabel="Epoch"),
    Curve("linear_r2", "R² of a linear decoder", x="epoch", xlabel="Epoch"),
    Curve("rmia_tpr", "Members found", x="fpr", xlabel="False positives", table="roc", log_x=True),
)


def find_party(party: object, clients: tuple[Client, ...]) -> int:
    """The index of the client with this name, or with this number counted from 1."""
    names = [client.name for client in clients]
    if isinstance(party, str) and party in names:
        return names.index(party)
    numbers = range(1, len(names) + 1)
    if isinstance(party, Real) and not isinstance(party, bool) and float(party) in numbers:
        return int(float(party)) - 1
    listed = ", ".join(f"{number} ({name})" for number, name in enumerate(names[:12], 1))
    if len(names) > 12:
        listed += ", …"
    raise UserError(
        f"There is no party={party}. Give a client's name, or its number from 1 to {len(names)}: "
        f"{listed}.{did_you_mean(str(party), names)}"
    )


def _measure(secret: str, examination: "Examination", party: int) -> "Finding":
    from vfl_repro.inference.checks import measure_cut_layer

    return measure_cut_layer(secret, examination, party)


def _measure_membership(examination: "Examination", party: int) -> "Finding":
    from vfl_repro.inference.checks import measure_membership

    return measure_membership(examination)


LABELS = Check(
    name="labels",
    title="Reading the labels",
    assumption="keeps the gradients that it is sent in training",
    harm="a party can read the labels",
    sentences={
        "leak_auc": "{party} tells the classes apart with an AUC of {found}, where 1 is perfect. "
        "From its own data alone it gets {baseline}.",
        "leak_accuracy": "{party} reads {found} of the training labels. From its own data alone "
        "it gets {baseline}.",
    },
    metrics=(
        _leak("leak_auc", "Label leak (AUC)", "leak_auc_baseline", compared=True),
        Metric("leak_auc_baseline"),
        _leak(
            "leak_accuracy", "Label leak (share of labels)", "leak_accuracy_baseline", compared=True
        ),
        Metric("leak_accuracy_baseline"),
        _leak("completion_auc", baseline="baseline_auc"),
        Metric("baseline_auc"),
        _leak("completion_accuracy", baseline="baseline_accuracy"),
        Metric("baseline_accuracy"),
        _leak("probe_auc"),
        _leak("probe_accuracy"),
        Metric("test_auc", worse="lower"),
        _leak("epsilon", at_most=None),
    ),
    fixes=(
        Fix("no_gradients", "vfl_repro.inference.NoGradients", "Send the parties no gradients"),
        Fix(
            "isotropic_noise",
            "vfl_repro.inference.IsotropicNoise",
            "Add noise to the gradients",
            {"ratio": 10},
        ),
        Fix(
            "label_dp", "vfl_repro.inference.LabelDP", "Train on randomised labels", {"epsilon": 1}
        ),
    ),
    measure=partial(_measure, "labels"),
)


def _measure_nodes(examination: "Examination", party: int) -> "Finding":
    from vfl_repro.inference.nodes import measure_nodes

    return measure_nodes(examination, party)


IN_NODES = "keeps which rows share each node in training"
LABELS = replace(
    LABELS, on_trees=replace(LABELS, assumption=IN_NODES, fixes=(), measure=_measure_nodes)
)
FEATURES = Check(
    name="features",
    title="Rebuilding a party's data",
    who="The server",
    assumption="keeps a party's embeddings, and knows its bottom model or some of its rows",
    harm="the server can rebuild a party's data",
    risk_to="partners",
    sentences={
        "leak_r2": "Rebuilds {found} of the variation in the data of {party}. Without that "
        "party's messages it gets {baseline}."
    },
    metrics=(
        _leak("leak_r2", "Feature leak (R²)", "baseline_r2", compared=True),
        Metric("baseline_r2"),
    ),
    fixes=(
        Fix(
            "client_votes", "vfl_repro.inference.ClientVotes", "Have each party send only its vote"
        ),
        Fix(
            "narrow",
            "vfl_repro.inference.NarrowEmbedding",
            "Have each party send one number",
            {"width": 1},
        ),
    ),
    measure=partial(_measure, "features"),
)
AT_THE_CUT = (LABELS.name, FEATURES.name)  # the checks that a recording can answer
MEMBERSHIP = Check(
    name="membership",
    title="Telling who was in the training set",
    who="Anyone who gets its predictions",
    assumption="knows people's whole rows and labels, and trains models like this one",
    harm="its predictions show who was in the training set",
    when="Once deployed",
    risk_to="people",
    by_party=False,
    sentences={
        "leak_tpr": "Picks out {found} of the training rows while it accuses 1% of the others. "
        "Without this model's predictions it gets {baseline}."
    },
    metrics=(replace(MEMBERS_FOUND, label="Members found"), Metric("baseline_tpr")),
    fixes=(
        Fix(
            "early_stopping",
            "vfl_repro.inference.EarlyStopping",
            "Keep the epoch that is best on validation rows",
        ),
        Fix("weight_decay", "vfl_repro.inference.WeightDecay", "Train with weight decay"),
    ),
    measure=_measure_membership,
)


@dataclass(frozen=True)
class InferenceStudy(Study):
    """The fields are the config keys of the same names; see docs/configuration.md."""

    name = "inference"
    metrics = METRICS
    curves = CURVES
    audit_checks = (LABELS, FEATURES, MEMBERSHIP)

    secret: Literal["labels", "features", "membership"] = "labels"
    party: Any = 1
    label_attack: Any = None
    feature_attack: Any = None
    defense: Any = None
    known_rows: Count | None = None
    scored_rows: Count = 2000
    seed: Seed = 0
    reference_pairs: Annotated[int, Field(ge=1, le=128)] = REFERENCE_PAIRS
    messages: Name | Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.messages is None:
            return
        if self.secret == "membership":
            raise UserError(
                "secret=membership attacks predictions, which a recording does not hold. Leave "
                "messages out."
            )
        if self.defense is not None:
            raise UserError(
                "A defence cannot change a training that has run. Record one that has it, or leave "
                "messages out to measure it on a training here."
            )

    def check_data(self, data: VerticalData) -> None:
        find_party(self.party, data.clients)

    def _inference(self, context: Context) -> "Inference":
        from vfl_repro.inference.run import Inference, as_defense

        return Inference(
            secret=self.secret,
            party=self.party,
            attacks=self.label_attack if self.secret == "labels" else self.feature_attack,
            defense=as_defense(self.defense, self.secret, context.choices.get("defense")),
            known_rows=self.known_rows,
            scored_rows=self.scored_rows,
            seed=self.seed,
        )

    def run(self, subject: "Subject", context: Context) -> Record:
        from vfl_repro.evasion.defenses.dropping import remaining, with_party_left

        if self.secret == "membership":
            subject, rest = remaining(subject, self.defense)
            record = replace(self, defense=rest)._of_membership(subject, context)
        else:
            party = find_party(self.party, subject.clients)
            subject, rest, party = with_party_left(subject, self.defense, party)
            record = replace(self, defense=rest, party=party + 1)._at_the_cut(subject, context)
        context.log_rounds(record.rounds)
        return record

    def _at_the_cut(self, subject: "Subject", context: Context) -> Record:
        from vfl_repro.support.checkpoint import Checkpoint

        inference = self._inference(context)
        context.tracker.start()
        if self.messages is not None:
            return inference.on_recording(read_recording(str(self.messages)), subject)
        checkpoint = Checkpoint(context.checkpoint_path) if context.checkpoint_path else None
        model = inference.defense.scheduled(subject.fresh(), subject.data)
        record = inference.run(model, subject.data, subject.device, checkpoint)
        return inference.or_as_deployed(record, subject)

    def _of_membership(self, subject: "Subject", context: Context) -> Record:
        from vfl_repro.inference.membership.leak import Membership
        from vfl_repro.inference.run import as_defense

        defense = as_defense(self.defense, self.secret, context.choices.get("defense"))
        context.tracker.start()
        return Membership(subject, defense, self.seed).run(self.reference_pairs)

    def cost(self, subject: "Subject", context: Context, probes: Probes) -> float:
        if self.messages is not None:  # nothing is trained, and no part stands for the attacks
            return probes.timed(partial(self._at_the_cut, subject, context))
        model = subject.fresh()
        short = copy.copy(model)
        short.epochs = 1
        if self.secret == "membership":
            training = partial(short.federation, subject.data, subject.device)
            seconds = probes.once("a plain epoch", partial(probes.timed, training))
            # A pair of references trains on the members and the outsiders.
            pair = 1 + len(subject.data.test) / len(subject.data.train)
            trainings = 1 + self.reference_pairs * pair
            return trainings * model.epochs_for(subject.data) * seconds

        def one_epoch() -> dict[str, Any]:
            return self._inference(context).run(short, subject.data, subject.device).metrics

        found = probes.once(self.secret, one_epoch)
        epochs = model.epochs_for(subject.data)
        # Label attacks read each epoch, and feature attacks mostly the last.
        readings = epochs if self.secret == "labels" else 1
        return epochs * found["training_seconds"] + readings * found["attack_seconds"]

    @classmethod
    def dashboard(cls) -> Dashboard:
        return Dashboard(
            curves={
                "Labels leaked, two classes (AUC)": ["leak_auc"],
                "Labels leaked, more classes (accuracy)": ["leak_accuracy"],
                "Features leaked to a linear decoder (R²)": ["linear_r2"],
            },
            results={
                "Label leak (AUC)": ["result/leak_auc", "result/leak_auc_baseline"],
                "Label leak (accuracy)": ["result/leak_accuracy", "result/leak_accuracy_baseline"],
                "Model completion": ["result/completion_accuracy", "result/baseline_accuracy"],
                "Feature leak (R²)": ["result/leak_r2", "result/baseline_r2"],
                "Members found": ["result/leak_tpr", "result/baseline_tpr"],
                "Utility": ["result/clean_accuracy", "result/test_auc"],
            },
            images={"Reconstructions": ["images/reconstructions"]},
        )


STUDY = InferenceStudy
