"""One call that trains a user's architecture with a listener on it, and measures what leaks."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from vfl_repro.auditing.evasion import _per_client
from vfl_repro.auditing.identity import describe
from vfl_repro.auditing.saving import save
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, Features, VerticalData
from vfl_repro.errors import UserError, require_choice, require_int
from vfl_repro.federation.own import validate
from vfl_repro.inference.architectures import OwnArchitecture, require_modules, thaw
from vfl_repro.inference.defenses.base import SECRETS
from vfl_repro.inference.features.attacks import Decoder, Inversion, UnSplit
from vfl_repro.inference.labels.attacks import (
    Axes,
    Clusters,
    Completion,
    Direction,
    EmbeddingClusters,
    Embeddings,
    Norm,
    Sign,
)
from vfl_repro.inference.run import Inference, as_defense
from vfl_repro.records.record import Record, plain
from vfl_repro.support.cache import digest
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.identity import is_ours
from vfl_repro.support.runtime import choose_device

EXACT_IN_FLOAT32 = 2**24


def default_attacks(secret: str) -> dict[str, Any]:
    """Those of the command, under the same names."""
    if require_choice("secret", secret, SECRETS) == "features":
        return {"decoder": Decoder(), "inversion": Inversion(), "unsplit": UnSplit()}
    return {
        **{"norm": Norm(1), "direction": Direction(1), "clusters": Clusters(1), "axes": Axes(1)},
        **{"norm_across": Norm(), "direction_across": Direction(scale="batch")},
        **{"clusters_across": Clusters(), "weighted_clusters_across": Clusters(scale="batch")},
        **{"axes_across": Axes(), "sign": Sign(scale="batch")},
        **{"embeddings": Embeddings(), "embedding_clusters": EmbeddingClusters()},
        "completion": Completion(),
    }


@torch.inference_mode(False)
@torch.enable_grad()
def audit_inference(
    bottoms: Sequence[nn.Module] | Mapping[str, nn.Module],
    top: nn.Module,
    features: Sequence[Any] | Mapping[str, Any],
    labels: Any,
    *,
    secret: str = "labels",
    party: int | str = 1,
    defense: Any = None,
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
) -> Record:
    """Find what client `party` learns of the labels, or the server of that client's features.

    `bottoms` has a module, and `features` an array or frame of all the rows, for each client, in
    order or by name. The rows are split 60/15/25, and copies of the modules are trained from fresh
    weights, so yours stay as they are. `seed` draws the split, the weights, the batches and the
    noise. The other arguments are the config keys of `study=inference`. With `output_dir`, the run
    record and its report are written there.
    """
    started = time.perf_counter()
    seed = require_int("seed", seed, 0, 2**32)
    attacks = default_attacks(secret) if attacks is None else attacks
    study = Inference(
        secret, party, attacks, as_defense(defense, secret), known_rows, scored_rows, seed
    )
    keys, bottoms, features = _per_client(bottoms, features)
    if len(bottoms) != len(features):
        raise UserError(
            f"There are {len(bottoms)} bottom models and {len(features)} feature arrays. Give one "
            "of each per client."
        )
    require_modules([*bottoms, top])
    names = [str(key) for key in keys or (f"client {n}" for n in range(1, len(bottoms) + 1))]
    chosen = choose_device(device)
    if output_dir is not None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
    trainable, data = _prepared(list(bottoms), top, list(features), labels, names, outputs, seed)
    training = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    network = SimpleNamespace(bottoms=trainable, top=top)
    model = OwnArchitecture(network, outputs, **training, seed=seed)
    parts = {"model": [*bottoms, top], "defense": defense, **attacks}
    identity = {
        name: identify(part) or uuid.uuid4().hex  # equal to no other
        for name, part in parts.items()
        if part is not None and not is_ours(type(part).__module__)
    }

    record = study.run(model, data, chosen)
    record.metrics = plain(record.metrics)
    record.identity = identity
    record.config = {
        **{"study": "inference", "secret": secret, "party": plain(party), "seed": seed},
        **{"known_rows": plain(known_rows), "scored_rows": plain(scored_rows)},
        "model": plain(training),
        "defense": {} if defense is None else describe(defense),
        f"{secret[:-1]}_attack": {name: describe(one) for name, one in attacks.items()},
    }
    record.choices = {"defense": "none" if defense is None else type(defense).__name__}
    record.seconds = round(time.perf_counter() - started, 3)
    if output_dir is not None:
        save(Path(output_dir), record)
    return record


def _prepared(
    bottoms: list[Any],
    top: nn.Module,
    features: list[Any],
    labels: Any,
    names: list[str],
    outputs: str,
    seed: int,
) -> tuple[list[nn.Module], VerticalData]:
    """Bottoms that take one array each, and the rows lined up, typed and split."""
    cpu = torch.device("cpu")
    own = validate(bottoms, top, features, labels, names=names, device=cpu, outputs=outputs)
    shares: list[Any] = list(own.test.features)
    for client, share in enumerate(shares):
        if isinstance(share, tuple):
            thaw(own.bottoms[client], bottoms[client])
            bottoms[client] = _Unpacking(own.bottoms[client], share)
            shares[client] = _packed(share, names[client])
    answers = own.test.labels
    with torch.no_grad():
        columns = own.top(torch.cat([part[:2] for part in own.embeddings], dim=1)).shape[1]
    class_names = own.class_names or map(str, range(max(2, columns)))
    clients = tuple(map(_client, names, features, shares))
    # The validator's notes on the top are about weights that the training discards.
    notes = tuple(note for note in own.notes if note.startswith(("The labels", "Client")))
    train, validation, test = gather(shares, answers, split_rows(answers, seed))
    about = clients, tuple(class_names), digest(shares, answers), notes
    return bottoms, VerticalData("your data", train, validation, test, *about)


def _client(name: str, given: Any, share: Features) -> Client:
    """With a frame's column names. An image is one column."""
    if share.ndim > 2 or sparse.issparse(share):
        return Client(name)
    count = math.prod(share.shape[1:])
    inputs = given.values() if isinstance(given, Mapping) else given
    frames = list(inputs) if isinstance(given, Mapping | tuple) else [given]
    columns = [str(column) for frame in frames for column in getattr(frame, "columns", ())]
    numbered = [f"column {number}" for number in range(1, count + 1)]
    return Client(name, tuple(columns if len(columns) == count else numbered))


def _packed(inputs: tuple[Features, ...], name: str) -> np.ndarray:
    arrays = [one for one in inputs if isinstance(one, np.ndarray)]
    if len(arrays) < len(inputs):
        raise UserError(f"{name} has a sparse input among several. Give it as a dense array.")
    wide = any(
        one.dtype == np.float64 or np.abs(one * 1.0).max() > EXACT_IN_FLOAT32 for one in arrays
    )
    flat = [one.reshape(len(one), -1) for one in arrays]
    return np.concatenate(flat, axis=1, dtype=np.float64 if wide else np.float32, casting="unsafe")


class _Unpacking(nn.Module):
    """Hands a bottom its several inputs, which lie side by side in one array."""

    def __init__(self, bottom: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.net = bottom
        self.shapes = [one.shape[1:] for one in inputs]
        self.types = [torch.from_numpy(np.zeros(0, one.dtype)).dtype for one in inputs]

    def forward(self, packed: Tensor) -> Tensor:
        parts = packed.split([math.prod(shape) for shape in self.shapes], dim=1)
        forms = zip(parts, self.shapes, self.types, strict=True)
        return self.net(*(part.reshape(len(part), *shape).to(kind) for part, shape, kind in forms))
