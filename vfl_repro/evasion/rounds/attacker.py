"""Runs an attack on any samples of a pool with any arm, through the oracle and the store."""

from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from vfl_repro.bandits import Arms
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.oracle import Oracle, Outcomes, WhiteBoxOracle
from vfl_repro.evasion.rounds.settings import Settings
from vfl_repro.evasion.rounds.store import OutcomeStore
from vfl_repro.evasion.server import Server, decisions
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.top import Inputs
from vfl_repro.evasion.victim import Victim
from vfl_repro.support import cache
from vfl_repro.support.fingerprint import fingerprint_or_none
from vfl_repro.support.runtime import full_precision

# Part of the store's key. Raise it when a built-in attack or defence would give other outcomes.
PROCEDURE = 1
# An automatic chunk holds about this many embedding values, which keeps a CPU's caches warm.
CHUNK_VALUES = 2**20
GPU_CHUNK_FACTOR = 16
PROBES_PER_SAMPLE = 20  # in a step of NES


def check_budget(attack: Attack, threat: Threat) -> None:
    needed = attack.min_queries * threat.repeats
    if threat.queries < needed:
        raise UserError(
            f"threat.queries={threat.queries} is too small for one step of this attack. "
            f"Give it at least {needed}."
        )


class Attacker:
    """`pool` has the test samples that rounds draw from. Methods take positions in the pool."""

    @torch.no_grad()
    def __init__(
        self, victim: Victim, server: Server, attack: Attack, threat: Threat, settings: Settings
    ) -> None:
        check_budget(attack, threat)
        threat.check_target(victim.classes)
        if attack.white_box and not victim.top.differentiable:
            raise UserError("The white-box attack needs a top model that is a torch module.")
        self.victim, self.server, self.attack = victim, server, attack
        self.threat, self.settings = threat, settings
        self.arms = Arms(len(victim.widths), threat.corrupt)
        self.chunk = settings.chunk or _automatic_chunk(victim.embeddings)
        self.shareable = not attack.has_memory and not server.randomised
        device, count = victim.embeddings.device, len(victim.labels)

        self.pool = np.arange(count)
        if settings.pool is not None and settings.pool < count:
            drawn = np.random.default_rng([settings.pool_seed, 0]).permutation(count)
            self.pool = np.sort(drawn[: settings.pool])
        goals = threat.goals(victim.labels, victim.classes, settings.pool_seed)
        self._goals = torch.as_tensor(goals[self.pool], dtype=torch.int64, device=device)
        self._clean = victim.embeddings[self.pool]
        server_key = self._key_of(server)
        self.store = self._open_store(server_key)

        attack.reset()
        self._generator = torch.Generator().manual_seed(settings.attack_seed)
        # Offset, so that the server's noise is not the attack's.
        noise = torch.Generator(device).manual_seed(settings.attack_seed + 2**31)
        server.deploy(victim.top, victim.training, noise)
        self.predictions = self._predict(server, server_key)
        self.attackable = ((self.predictions == goals) != threat.targeted)[self.pool]

    def undefended_predictions(self) -> np.ndarray:
        if type(self.server) is Server:
            return self.predictions
        plain = Server()
        key = self._key_of(plain)
        plain.deploy(self.victim.top, self.victim.training, self.server.generator)
        return self._predict(plain, key)

    @torch.no_grad()
    def _predict(self, server: Server, key: str | None) -> np.ndarray:
        """The clean class of every test sample. Dear on a large model, so stored if it can be."""

        def predict() -> cache.Arrays:
            with full_precision():
                classes = decisions(server, self.victim.embeddings, self.chunk)
            return {"classes": classes.cpu().numpy()}

        return (cache.cached_arrays("predictions", key, predict) if key else predict())["classes"]

    def outcomes(self, arm: int, samples: np.ndarray) -> Outcomes:
        """Attack the samples, a chunk at a time. One that is named twice is attacked once."""
        distinct = samples[np.sort(np.unique(samples, return_index=True)[1])]
        success, queries = np.zeros(len(self.pool), bool), np.zeros(len(self.pool), np.int64)
        for start in range(0, len(distinct), self.chunk):
            part = distinct[start : start + self.chunk]
            found = self._find(arm, part)
            success[part], queries[part] = found.success, found.queries
        return Outcomes(success[samples], queries[samples])

    def _find(self, arm: int, samples: np.ndarray) -> Outcomes:
        if self.store is None:
            return self._attack(arm, samples)
        # A step on a few samples takes as long as one on many, so work ahead while that is cheap.
        batch = min(2 * len(samples), self.chunk // PROBES_PER_SAMPLE)
        ahead = np.flatnonzero(self.attackable)
        return self.store.get(arm, samples, partial(self._attack, arm), ahead, batch)

    @torch.no_grad()
    def _attack(self, arm: int, samples: np.ndarray) -> Outcomes:
        columns = self.victim.columns(self.arms.members(arm))
        inputs = Inputs(self.server.top, self._clean[samples], columns, self.settings.fast)
        kind = WhiteBoxOracle if self.attack.white_box else Oracle
        goals, classes = self._goals[samples], self.victim.classes
        oracle = kind(self.server, inputs, goals, classes, self.threat, self.chunk)
        if not self.attack.has_memory:
            self._generator.manual_seed(self.settings.attack_seed)
        with full_precision():
            return oracle._verdict(self.attack.run(oracle, self._generator))

    def _key_of(self, server: Server) -> str | None:
        """A hash of all that determines the replies of a server that is not yet deployed."""
        if server.randomised or not self.settings.store:
            return None
        victim = self.victim
        calibrates = type(server).deploy is not Server.deploy
        model = [victim.top.model, victim.top.outputs, victim.embeddings, server]
        model += [victim.training() if calibrates else None, victim.embeddings.device.type]
        content = fingerprint_or_none(model)
        return None if content is None else cache.digest(PROCEDURE, content)

    def _open_store(self, server_key: str | None) -> OutcomeStore | None:
        attack = fingerprint_or_none([self.attack, self._goals, self.pool, self.victim.widths])
        if server_key is None or attack is None or not self.shareable:
            return None
        settings = [asdict(self.threat), self.settings.attack_seed, self.settings.fast]
        return OutcomeStore(cache.digest(server_key, attack, settings), len(self.pool))


def _automatic_chunk(embeddings: torch.Tensor) -> int:
    rows = min(4096, max(64, CHUNK_VALUES // embeddings.shape[1]))
    return rows if embeddings.device.type == "cpu" else rows * GPU_CHUNK_FACTOR
