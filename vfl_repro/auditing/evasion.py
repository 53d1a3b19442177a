"""One call that audits a user's own trained model."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn

from vfl_repro.analysis.report import run_report
from vfl_repro.bandits import Bandit, EmpiricalMaxTS
from vfl_repro.data.types import Client, Features, Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.rounds.campaign import Campaign
from vfl_repro.evasion.rounds.settings import Settings
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import make_victim
from vfl_repro.records.record import Record, plain, write_record
from vfl_repro.support import cache
from vfl_repro.support.runtime import choose_device, full_precision


def audit(
    bottoms: Sequence[nn.Module],
    top: Callable[[Any], Any],
    features: Sequence[Any],
    labels: Any,
    *,
    threat: Threat | None = None,
    attack: Attack | None = None,
    bandit: Bandit | None = None,
    defense: Server | None = None,
    outputs: str | None = None,
    client_names: Sequence[str] | None = None,
    training_features: Sequence[Any] | None = None,
    output_dir: str | Path | None = None,
    device: str = "auto",
    **settings: Any,
) -> Record:
    """Find which clients are the most exposed, how often an attack succeeds, and at what cost.

    `bottoms` has a module, and `features` an array of test samples, for each client. `labels` are
    class numbers from 0. `top` takes the joined embeddings: a module, by default giving logits,
    or any function of a NumPy array, by default giving probabilities; `outputs` says otherwise.
    Modules are copied, so yours stay as they are. Defences that calibrate need
    `training_features`. With `output_dir`, the run record and its report are written there.

    `settings` are the config keys rounds, batch_size, seed, attack_seed, pool, resample,
    pool_seed, measure_arms, store, fast and chunk.
    """
    started = time.perf_counter()
    if unknown := sorted(settings.keys() - asdict(Settings()).keys()):
        raise UserError(f"Unknown settings {unknown}. Use: {', '.join(asdict(Settings()))}.")
    threat, chosen = threat or Threat(), Settings(**settings)
    bandit, attack, defense = bandit or EmpiricalMaxTS(), attack or Nes(), defense or Server()
    parts = {"bandit": bandit, "attack": attack, "defense": defense}
    config = {name: _describe(part) for name, part in parts.items()}
    numbers = [f"client {number}" for number in range(1, len(bottoms) + 1)]
    names = numbers if client_names is None else client_names
    trained_on = features if training_features is None else training_features
    if not len(bottoms) == len(features) == len(names) == len(trained_on):
        raise UserError(
            f"There are {len(bottoms)} bottom models, {len(features)} feature arrays and "
            f"{len(names)} client names. Give one of each per client."
        )
    test = _test_split(_shares(features, bottoms), labels)
    # Copies, since a run leaves its state in these.
    copies = copy.deepcopy(bandit), copy.deepcopy(attack), copy.deepcopy(defense)
    campaign = Campaign(len(bottoms), *copies, threat, chosen)
    if output_dir is not None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)

    place = choose_device(device)
    outputs = outputs or ("logits" if isinstance(top, nn.Module) else "probabilities")
    training = None if training_features is None else _shares(training_features, bottoms)
    clients = [Client(str(name)) for name in names]
    with full_precision():
        frozen = [_frozen(bottom, place) for bottom in bottoms]
        victim = make_victim(
            frozen, Top(_frozen(top, place), outputs), test, training, clients, place
        )
    record = campaign.run(victim)

    record.metrics = plain(record.metrics)
    record.data_checksum = cache.digest(test.features, test.labels)
    record.config = {"study": "evasion", "threat": asdict(threat), **asdict(chosen), **config}
    record.choices = {name: type(part).__name__ for name, part in parts.items()}
    record.seconds = round(time.perf_counter() - started, 3)
    if output_dir is not None:
        write_record(Path(output_dir), record, run_report(record))
    return record


def _frozen(model: Any, device: torch.device) -> Any:
    if not isinstance(model, nn.Module):
        return model
    # deepcopy refuses tensors computed from parameters, such as the old weight_norm leaves behind.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(t): t.detach().clone() for t in attributes if getattr(t, "grad_fn", None)}
    return copy.deepcopy(model, computed).eval().requires_grad_(False).to(device, torch.float32)


def _describe(part: object) -> dict[str, Any]:
    simple = bool | int | float | str | None
    public = {k: v for k, v in vars(part).items() if k[0] != "_" and isinstance(v, simple)}
    return plain({"_target_": f"{type(part).__module__}.{type(part).__qualname__}", **public})


def _array(values: Any) -> Features:
    if sparse.issparse(values):
        return sparse.csr_matrix(values, dtype=np.float32)
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise UserError("Features and labels must be arrays of numbers. Encode any text first.")
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _shares(features: Sequence[Any], bottoms: Sequence[Any]) -> tuple[Features, ...]:
    """Whole numbers become float32, unless they are a tensor or the bottom looks them up."""
    shares = []
    for values, bottom in zip(features, bottoms, strict=True):
        layers = bottom.modules() if isinstance(bottom, nn.Module) else ()
        looked_up = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        kept = looked_up or isinstance(values, torch.Tensor)
        shares.append(_array(values) if kept else _array(values).astype(np.float32, copy=False))
    return tuple(shares)


def _test_split(shares: tuple[Features, ...], labels: Any) -> Split:
    classes = _array(labels)
    if classes.ndim == 2 and classes.shape[1] == 1:
        classes = classes[:, 0]
    if classes.ndim != 1 or not len(classes) or (classes < 0).any() or (classes % 1 != 0).any():
        raise UserError("labels must hold one class number, from 0, for each test sample.")
    for number, share in enumerate(shares, 1):
        if share.shape[0] != len(classes):
            raise UserError(
                f"Client {number} has {share.shape[0]} samples, but there are {len(classes)} "
                "labels. Give every client the same samples, in the same order."
            )
    return Split(shares, classes.astype(np.int64))
