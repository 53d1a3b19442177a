"""One call that plays a user's federation for a few epochs, and attacks its gradients."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from vfl_repro.auditing.evasion import _per_client
from vfl_repro.auditing.identity import describe
from vfl_repro.auditing.inference import _client, _packed, _Unpacking
from vfl_repro.auditing.saving import save
from vfl_repro.data.types import Client, Coding, Features, Split, VerticalData
from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own import validate
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.inference.architectures import OwnArchitecture, require_modules, thaw
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.run import Leakage
from vfl_repro.leakage.solve.method import Solve
from vfl_repro.records.record import Record, plain
from vfl_repro.support.cache import digest
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.identity import is_ours
from vfl_repro.support.runtime import choose_device, seeded

DEFAULT_IMAGES = 128


@torch.inference_mode(False)
@torch.enable_grad()
def audit_leakage(
    bottoms: Sequence[nn.Module] | Mapping[str, nn.Module],
    top: nn.Module,
    features: Sequence[Any] | Mapping[str, Any],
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
) -> Record:
    """Find how much of the training samples a server recovers from the parameters' gradients.

    `bottoms` has a module, and `features` an array or frame of all the samples, for each client, in
    order or by name. `images` of the samples are private, 128 or all by default, and the others
    give the server its side knowledge. Copies of the modules are attacked, with the weights that
    they have, so yours stay as they are. The other arguments are the config keys of
    `study=leakage`. With `output_dir`, the run record and its report are written there.
    """
    started = time.perf_counter()
    seed = require_int("seed", seed, 0, 2**32)
    keys, bottoms, features = _per_client(bottoms, features)
    if len(bottoms) != len(features):
        raise UserError(
            f"Give one feature array per bottom. There are {len(features)} for {len(bottoms)}."
        )
    require_modules([*bottoms, top])
    names = [str(key) for key in keys or (f"client {n}" for n in range(1, len(bottoms) + 1))]
    chosen = choose_device(device)
    if output_dir is not None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
    network, data = _prepared(list(bottoms), top, list(features), labels, names, outputs)
    count = min(DEFAULT_IMAGES, len(data.train)) if images is None else images
    parts: dict[str, Any] = {"inversion": inversion or Solve()}
    parts["defense"] = defense or GradientDefense()
    settings: dict[str, Any] = {
        **{"batch_size": batch_size, "rounds": rounds, "labels_given": labels_given},
        **{"learning_rate": learning_rate, "optimizer": optimizer, "peer": peer, "seed": seed},
        "batch_statistics": batch_statistics,
    }
    study = Leakage(count, **parts, **settings)
    own = {name: one for name, one in parts.items() if not is_ours(type(one).__module__)}
    identity = {
        name: identify(part) or uuid.uuid4().hex  # equal to no other
        for name, part in (own | {"model": [*bottoms, top]}).items()
    }
    described = {name: describe(part) for name, part in parts.items()}

    record = study.run(with_own_weights(network, outputs, data), data, chosen)
    record.metrics = plain(record.metrics)
    record.identity = identity
    record.config = plain({"study": "leakage", "images": count, **settings, **described})
    record.choices = {name: type(part).__name__ for name, part in parts.items()}
    if defense is None:
        record.config["defense"] = {}
        record.choices["defense"] = "none"
    record.seconds = round(time.perf_counter() - started, 3)
    if output_dir is not None:
        save(Path(output_dir), record)
    return record


@torch.no_grad()
def with_own_weights(network: Any, outputs: str, data: VerticalData) -> Federation:
    """A checked copy of a user's `bottoms` and `top`, which trains the weights that they do."""
    with seeded(0):
        federation = OwnArchitecture(network, outputs).build(data)
    originals = map(unwrapped, (*network.bottoms, network.top))
    for copy, original in zip((*federation.bottoms, federation.top), originals, strict=True):
        tensors = ([*one.parameters(), *one.buffers()] for one in (copy, original))
        for redrawn, given in zip(*tensors, strict=True):
            redrawn.copy_(given)
    return federation


def _prepared(
    bottoms: list[Any], top: Any, features: list[Any], labels: Any, names: list[str], outputs: str
) -> tuple[SimpleNamespace, VerticalData]:
    """Bottoms that take one array each, and all the rows in the user's order, as training rows."""
    own = validate(
        bottoms, top, features, labels, names=names, device=torch.device("cpu"), outputs=outputs
    )
    shares: list[Any] = list(own.test.features)
    for number, (inputs, checked) in enumerate(zip(own.test.features, own.bottoms, strict=True)):
        if isinstance(inputs, tuple):
            thaw(checked, bottoms[number])
            bottoms[number] = _Unpacking(checked, inputs)
            shares[number] = _packed(inputs, names[number])
    answers = own.test.labels
    clients = tuple(map(_with_codings, map(_client, names, features, shares), shares))
    classes = tuple(own.class_names or map(str, range(answers.max() + 1)))
    none = Split(tuple(share[:0] for share in shares), answers[:0])
    about = clients, classes, digest(shares, answers), tuple(own.notes)
    data = VerticalData("your data", Split(tuple(shares), answers), none, none, *about)
    return SimpleNamespace(bottoms=bottoms, top=top), data


def _with_codings(client: Client, share: Features) -> Client:
    """Neighbouring columns of 0 and 1 with a single 1 in every row are taken for one category."""
    if not client.holds or not isinstance(share, np.ndarray):
        return client
    flat = share.reshape(len(share), math.prod(share.shape[1:]))
    binary = [np.isin(one, (0, 1)).all() for one in flat.T]
    columns = []
    start = 0
    while start < flat.shape[1]:
        stop = start
        ones = np.zeros(len(flat))
        while stop < flat.shape[1] and binary[stop] and (ones + flat[:, stop]).max() <= 1:
            ones = ones + flat[:, stop]
            stop = stop + 1
        names = client.holds[start:stop]
        if len(names) > 1 and ones.min() == 1:
            stems = (name.split("_")[:-1] for name in names)  # as pandas.get_dummies writes them
            shared = takewhile(lambda words: len(set(words)) == 1, zip(*stems, strict=False))
            prefix = "_".join(words[0] for words in shared)
            values = tuple(name.removeprefix(f"{prefix}_") for name in names)
            columns.append((prefix or f"{names[0]} to {names[-1]}", Coding(values)))
        else:
            columns.append((client.holds[start], Coding(whole=not (flat[:, start] % 1).any())))
        start += columns[-1][1].width
    holds, codings = zip(*columns, strict=True)
    return replace(client, holds=holds, codings=codings)
