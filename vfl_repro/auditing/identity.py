"""What an audit's record says of its parts, so that a report averages only like with like."""

import uuid
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.own import Validated
from vfl_repro.federation.own.findings import spread_out
from vfl_repro.records.record import plain
from vfl_repro.support.cache import digest
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.identity import is_ours
from vfl_repro.support.runtime import full_precision

PROBE_ROWS = 128


def describe(part: object) -> dict[str, Any]:
    """A part's class and settings, for the record's config."""
    ours = is_ours(type(part).__module__)
    # Ours keep some settings under private names. A user's other state goes into its identity.
    settings = {
        name.lstrip("_"): value
        for name, value in vars(part).items()
        if _is_simple(value) and (name[0] != "_" or (ours and value is not None))
    }
    return plain({"_target_": f"{type(part).__module__}.{type(part).__qualname__}", **settings})


def _is_simple(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, bool | int | float | str | None) for item in items)


@torch.no_grad()
def identity_of(
    parts: Mapping[str, object], own: Validated, victim: Victim, threat: Threat
) -> dict[str, str]:
    """Hashes of the model, and of the parts that are the user's own. Call it before they run."""
    identity = {
        name: identify(part) or uuid.uuid4().hex  # equal to no other
        for name, part in parts.items()
        if not is_ours(type(part).__module__)
    }
    # By what the model computes, which also serves for TorchScript and for any function.
    clean = victim.embeddings[spread_out(len(victim.labels), PROBE_ROWS)]
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(clean.device)
    with full_precision():
        answers = victim.top(torch.cat([clean, clean + noise * clean.std(0) / 10]))
    content = identify(own.top) if isinstance(own.top, nn.Module) else None
    arrays = victim.embeddings.cpu().numpy(), answers.cpu().numpy()
    identity["model"] = digest(*arrays, victim.widths, content)
    if (
        getattr(type(parts["defense"]), "deploy", None) is not Server.deploy
        or not threat.shares_a_range
    ):
        identity["training_features"] = digest(own.training, own.training_labels)
    return identity
