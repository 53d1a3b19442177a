"""The Python calls that audit a user's own model. Each makes a subject and a study, and runs it."""

import copy
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import nn

from vfl_repro.auditing.scope import read_threat
from vfl_repro.auditing.study import AuditStudy
from vfl_repro.bandits import Bandit, EmpiricalMaxTS
from vfl_repro.data.datasets.recorded import Recorded
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.study import EvasionStudy, RoundSettings
from vfl_repro.evasion.threat import Threat
from vfl_repro.federation.combined import Combined, combination
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.own.subject import OwnSubject, Samples
from vfl_repro.federation.subject import Subject
from vfl_repro.finish import finish
from vfl_repro.inference.run import default_attacks
from vfl_repro.inference.study import InferenceStudy
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.study import LeakageStudy
from vfl_repro.models import SmallModel
from vfl_repro.models.trees.subject import own_subject
from vfl_repro.records.declaration import Context, Fix
from vfl_repro.records.overrides import COMBINED
from vfl_repro.records.record import Record, plain
from vfl_repro.records.tracking import Tracker
from vfl_repro.records.upgrade import with_todays_keys
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.identity import content_of, is_ours
from vfl_repro.support.runtime import choose_device

Bottoms = Sequence[nn.Module] | Mapping[str, nn.Module]
Defenses = TrainingDefense | Sequence[TrainingDefense]
ByClient = Sequence[Any] | Mapping[str, Any]

DEFAULT_IMAGES = 128
GROUPS = ("bandit", "attack", "inversion", "defense")
ATTACK_SETS = ("label_attack", "feature_attack")


@torch.inference_mode(False)  # the white-box attack and some defences need gradients
@torch.enable_grad()
def audit(
    bottoms: Bottoms | None,
    top: Any,
    features: ByClient,
    labels: Any,
    *,
    threat: Threat | None = None,
    attack: Attack | None = None,
    bandit: Bandit | None = None,
    defense: Server | Defenses | None = None,
    outputs: str | None = None,
    client_names: Sequence[str] | None = None,
    training_features: ByClient | None = None,
    output_dir: str | Path | None = None,
    device: str = "auto",
    training_labels: Any = None,
    export: str | Path | None = None,
    evidence: str | Path | None = None,
    join: str = "concat",
    positive: Any = None,
    threshold: float | None = None,
    **settings: Any,
) -> Record:
    """Find which clients are the most exposed, how often an attack succeeds, and at what cost.

    The model is probed first, and one `UserError` lists all that would make a number wrong.
    Modules are copied, so yours stay as they are.

    Args:
        bottoms: A module for each client, in order or by name. None for trees on their columns.
        top: Takes the embeddings. A module, any function, or an ensemble of trees or its file.
        features: An array or frame of test samples for each client. A bottom with several inputs
            gets a tuple or dict of them.
        labels: The samples' class numbers, from 0.
        threat: What the attacker wants and may do.
        attack: By default `Nes()`.
        bandit: Picks the clients to corrupt. By default `EmpiricalMaxTS()`.
        defense: A `Server`, or a defence in training, which trains a copy of the model, or a
            list of such.
        positive: The class that the model is there to catch, by name. By default the rare one.
        threshold: A row is positive if its probability is at least this. By default the highest
            class wins, unless the model is an export with a threshold of its own.
        outputs: "logits" (the default for a module) or "probabilities" (for a function).
        client_names: What reports call the clients.
        training_features: The rows that ranges come from, and that defences calibrate on.
        output_dir: A folder for the run record and its report.
        device: "auto", "cpu", "cuda" or "cuda:N".
        training_labels: For a defence in training.
        export: A folder for the model, which `load_model` reads.
        evidence: A folder for what each success sent, which `replay` reads.
        join: What the top takes: the embeddings side by side ("concat"), their "sum" or their
            "mean". With these two, `top` may be None.
        settings: The config keys rounds, batch_size, seed, attack_seed, pool, resample,
            pool_seed, measure_arms, store, fast, chunk, asr_over, certify, cross_check and bracket.
    """
    context = _context(output_dir)
    _require_known(settings, [key.name for key in fields(RoundSettings)])
    study = EvasionStudy(
        threat=threat or Threat(),
        # Copies, since a run leaves its state in these.
        bandit=copy.deepcopy(bandit) or EmpiricalMaxTS(),
        attack=copy.deepcopy(attack) or Nes(),
        defense=copy.deepcopy(combination(defense)),
        export=export,
        evidence=evidence,
        positive=positive,
        threshold=threshold,
        **settings,
    )
    subject = own_subject(
        bottoms,
        top,
        join=join,
        test=Samples(features, labels),
        training=Samples(training_features, training_labels),
        names=client_names,
        outputs=outputs,
        device=device,
    )
    return _run(study, subject, context)


@torch.inference_mode(False)
@torch.enable_grad()
def audit_federation(
    bottoms: Bottoms | None,
    top: Any,
    features: ByClient,
    labels: Any,
    *,
    training_features: ByClient | None = None,
    training_labels: Any = None,
    threat: Threat | Mapping[str, Any] | None = None,
    defense: Defenses | None = None,
    positive: Any = None,
    threshold: float | None = None,
    outputs: str | None = None,
    client_names: Sequence[str] | None = None,
    output_dir: str | Path | None = None,
    export: str | Path | None = None,
    device: str = "auto",
    training_groups: Any = None,
    join: str = "concat",
    **settings: Any,
) -> Record:
    """Find which party can do what to your model, what can be proved, and which change helps.

    The record's `metrics["passed"]` says whether the requirements hold.

    Args:
        bottoms, top, features, labels: The model and its test samples, as for `audit`.
        training_features, training_labels: With these, copies of the model are also trained, to
            measure leaks and to try defences.
        threat: Changes to the audit's defaults, such as `{"trusted": ["bank"]}`, or a `Threat`.
        defense: A defence in training, or a list of them. The model is audited as they leave it.
        positive, threshold: As for `audit`. Attacks, proofs, fixes and the export decide by them.
        outputs, client_names, output_dir, export, device, join: As for `audit`.
        training_groups: For each training row, whom it is about. Such rows stay in one split.
        settings: The config keys checks, worth, fixes, auc_budget, betas, minutes, precision, pool,
            examples, examples_on_page, messages, workers, seed and require.
    """
    context = _context(output_dir)
    _require_known(settings, [key.name for key in fields(AuditStudy)])
    settings |= {"positive": positive, "threshold": threshold}
    study = AuditStudy(threat=threat, defense=combination(defense), export=export, **settings)
    context.command_for = _call_for
    subject = own_subject(
        bottoms,
        top,
        join=join,
        test=Samples(features, labels),
        training=Samples(training_features, training_labels, training_groups),
        names=client_names,
        outputs=outputs,
        device=device,
        seed=study.seed,
    )
    stated, largest = read_threat(threat)
    keys = {"threat": asdict(stated) | {"corrupt": largest}, "checks": study.chosen}
    return _run(study, subject, context, keys)


@torch.inference_mode(False)
@torch.enable_grad()
def audit_inference(
    bottoms: Bottoms | None = None,
    top: nn.Module | None = None,
    features: ByClient | None = None,
    labels: Any = None,
    *,
    secret: str = "labels",
    party: int | str = 1,
    defense: Defenses | None = None,
    attacks: Mapping[str, Any] | None = None,
    outputs: str = "logits",
    epochs: int | None = None,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    known_rows: int | None = None,
    scored_rows: int = 2000,
    seed: int = 0,
    output_dir: str | Path | None = None,
    device: str = "auto",
    groups: Any = None,
    select_on: str = "validation",
    join: str = "concat",
    messages: str | Path | None = None,
) -> Record:
    """Find what a client learns of the labels, or the server of a client's features.

    Copies of the modules are trained from fresh weights, so yours stay as they are.

    Args:
        bottoms, top: As for `audit`, but all are torch modules.
        features, labels: All the rows, which are split 60/15/25.
        secret: "labels", "features" or "membership".
        party: By name or number from 1: the curious client, or for features the one spied on.
        defense: What the training is under: one defence, or a list of them.
        attacks: By name. The default is all of ours for this secret.
        outputs: What the top returns: "logits" or "probabilities".
        epochs, batch_size, learning_rate, select_on: Of the training.
        known_rows: How many rows of the party's features the server knows.
        scored_rows: On how many rows a feature attack is scored.
        seed: Draws the split, the weights, the batches and the noise.
        output_dir, device, join: As for `audit`.
        groups: For each row, whom it is about. Such rows stay in one split, and ε covers them all.
        messages: A recording of your own training, which is attacked in place of one here. The
            modules are then those that it ended with. They and the rows may all be left out.
    """
    context = _context(output_dir)
    attacks = default_attacks(secret) if attacks is None else attacks
    stated_secret: Any = secret
    study = InferenceStudy(
        secret=stated_secret,
        party=party,
        label_attack=attacks if secret == "labels" else None,
        feature_attack=attacks if secret == "features" else None,
        defense=combination(defense),
        known_rows=known_rows,
        scored_rows=scored_rows,
        seed=seed,
        messages=messages,
    )
    if messages is not None and all(part is None for part in (bottoms, top, features, labels)):
        rows = Recorded(path=messages).load()
        return _run(study, Subject(SmallModel(), rows, choose_device(device)), context)
    if (bottoms is None and top is None) or features is None or labels is None:
        raise UserError("Give the bottoms, the top, the features and the labels, or only messages.")
    training = {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "select_on": select_on,
    }
    subject = own_subject(
        bottoms,
        top,
        join=join,
        training=Samples(features, labels, groups),
        outputs=outputs,
        device=device,
        seed=study.seed,
        training_settings=training,
    )
    return _run(study, subject, context, {"model": training})


@torch.inference_mode(False)
@torch.enable_grad()
def audit_leakage(
    bottoms: Bottoms,
    top: nn.Module | None,
    features: ByClient,
    labels: Any,
    *,
    images: int | None = None,
    batch_size: int = 16,
    inversion: Inversion | None = None,
    defense: GradientDefense | None = None,
    outputs: str = "logits",
    rounds: int | None = None,
    labels_given: bool = False,
    learning_rate: float = 0.0,
    optimizer: str = "sgd",
    batch_statistics: bool = True,
    peer: bool = False,
    seed: int = 0,
    output_dir: str | Path | None = None,
    device: str = "auto",
    groups: Any = None,
    join: str = "concat",
) -> Record:
    """Find how much of the training samples a server recovers from the parameters' gradients.

    Copies of the modules are attacked, with the weights that they have.

    Args:
        bottoms, top: As for `audit`, but all are torch modules.
        features, labels: All the samples.
        images: How many of them are private: 128 by default, or all if there are fewer. The others
            give the server its side knowledge.
        batch_size: Samples in a round.
        inversion: The attack. By default `Solve()`.
        defense: What the clients do to their gradients.
        outputs: What the top returns: "logits" or "probabilities".
        rounds: The most that the server watches. The default follows from the inversion.
        labels_given: Whether the server knows each batch's labels.
        learning_rate, optimizer: Of the training while it watches. 0 freezes the model.
        batch_statistics: Whether batch norm is in training mode.
        peer: Whether TabLeak's method attacks a table's rows too.
        seed: Draws the private samples, the batches and the noise.
        output_dir, device, join: As for `audit`.
        groups: For each row, whom it is about. Such rows stay in one split, and ε covers them all.
    """
    context = _context(output_dir)
    subject = own_subject(
        bottoms,
        top,
        join=join,
        training=Samples(features, labels, groups),
        outputs=outputs,
        device=device,
        keeps_all_rows=True,
    )
    stated_optimizer: Any = optimizer
    study = LeakageStudy(
        inversion=inversion or Solve(),
        defense=combination(defense),
        images=min(DEFAULT_IMAGES, len(subject.data.train)) if images is None else images,
        batch_size=batch_size,
        rounds=rounds,
        labels_given=labels_given,
        learning_rate=learning_rate,
        optimizer=stated_optimizer,
        batch_statistics=batch_statistics,
        peer=peer,
        seed=seed,
    )
    return _run(study, subject, context)


def _context(output_dir: str | Path | None) -> Context:
    folder = None if output_dir is None else Path(output_dir).expanduser()
    if folder is not None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(
                f"Cannot write to output_dir={folder}: {error.strerror}. Use another folder."
            ) from error
    return Context(Tracker(), folder)


def _require_known(settings: Collection[str], known: Collection[str]) -> None:
    for key in settings:
        if key not in known:
            hint = did_you_mean(key, known)
            raise UserError(f"{key} is not a setting. Use any of: {', '.join(known)}.{hint}")


def _run(
    study: Any, subject: Subject, context: Context, keys: Mapping[str, Any] | None = None
) -> Record:
    """`keys` go into the record's config beside the study's own."""
    config = {key.name: getattr(study, key.name) for key in fields(study)}
    parts = {group: config[group] for group in GROUPS if config.get(group) is not None}
    context.choices = {"defense": "none"} | {group: _title(part) for group, part in parts.items()}
    # Parts are described before they run, which leaves its state in them.
    config["defense"] = {}
    config |= {group: describe(part) for group, part in parts.items()}
    for group in ATTACK_SETS:
        if isinstance(attacks := config.pop(group, None), Mapping):
            config[group] = {name: describe(attack) for name, attack in attacks.items()}
            parts |= attacks
    if isinstance(config.get("threat"), Threat):
        config["threat"] = asdict(config["threat"])
    paths = {key: str(value) for key, value in config.items() if isinstance(value, Path)}
    config = plain({"study": study.name, **config, **paths, **(keys or {})})
    context.config = with_todays_keys(config)  # which gives our classes their public names
    context.identity = _identity(study, subject) | {
        name: identify(part) or uuid.uuid4().hex  # which equals no other
        for name, part in parts.items()
        if not all(is_ours(type(single).__module__) for single in _singles(part))
    }
    return finish(study.run(subject, context), study, subject, context)


def _singles(part: object) -> Sequence[object]:
    return part.parts if isinstance(part, Combined) else [part]


def _title(part: object) -> str:
    return "+".join(type(single).__name__ for single in _singles(part))


def _identity(study: Any, subject: Subject) -> dict[str, str]:
    """Hashes of the user's model and of their recording, as far as they gave them."""
    identity = subject.identity() if isinstance(subject, OwnSubject) else {}
    messages = getattr(study, "messages", None)
    if messages is not None and (content := content_of(str(messages), folders=False)):
        identity["messages"] = content
    return identity


def describe(part: object) -> dict[str, Any]:
    """A part's class and plain settings. Any other state of a user's goes into its identity."""
    kind = type(part)
    if isinstance(part, Combined):
        singles = {single.title: describe(single) for single in part.parts}
        return {"_target_": COMBINED, **singles}
    given = getattr(part, "__dict__", {})
    if is_dataclass(part):
        given = {key.name: getattr(part, key.name) for key in fields(part) if key.init}
    settings = {
        name: value
        for name, value in given.items()
        if _is_simple(value) and not name.startswith("_")
    }
    return plain({"_target_": f"{kind.__module__}.{kind.__qualname__}", **settings})


def _is_simple(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, bool | int | float | str | None) for item in items)


def _call_for(fixes: Sequence[Fix]) -> str:
    calls = ", ".join(map(_constructor, fixes))
    defense = calls if len(fixes) == 1 else f"[{calls}]"
    return f"audit_federation(..., defense={defense})"


def _constructor(fix: Fix) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in fix.settings.items())
    return f"{fix.target}({arguments})"
