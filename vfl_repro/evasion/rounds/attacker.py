"""Runs an attack on any samples of a pool with any arm, through the oracle and the store."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.deliverables import Witnesses
from vfl_repro.evasion.oracle import Oracle, Outcomes, WhiteBoxOracle
from vfl_repro.evasion.reach import Space
from vfl_repro.evasion.server import Server, decisions
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.student import Student
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.top import Inputs, Queries, Top
from vfl_repro.evasion.victim import Victim
from vfl_repro.support import cache
from vfl_repro.support.fingerprint import hashable, holds_users_code, identify, probing, responses
from vfl_repro.support.probes import checked
from vfl_repro.support.runtime import full_precision

UNKNOWN = -1  # the queries of a sample that has not been attacked
# An automatic chunk holds about this many embedding values, which keeps a CPU's caches warm.
CHUNK_VALUES = 2**20
GPU_CHUNK_FACTOR = 16
GPU_PATIENCE = 8  # calls of `oracle.active` between two waits for the device
PROBES_PER_SAMPLE = 20  # in a step of NES
REMEMBERED_OUTCOMES = 2**24  # in memory, during one run
# Before a stored result of a user's code is used, so many samples are answered or attacked again.
ANSWERED_AGAIN = 128
ATTACKED_AGAIN = 8


def check_budget(attack: Attack, threat: Threat) -> None:
    """Refuse a budget that is too small for one step."""
    needed = attack.min_queries * threat.repeats
    if threat.queries < needed:
        raise UserError(
            f"threat.queries={threat.queries} is too small for one step of this attack. "
            f"Give it at least {needed}."
        )


def has_fixed_outcomes(
    attack: Attack, server: Server, threat: Threat, settings: RoundSettings
) -> bool:
    """Whether a sample meets the same end through an arm whenever it is attacked."""
    return not (
        attack.has_memory or server.randomised or threat.range_over(settings.pool) == "batch"
    )


class Attacker:
    """One attack on one deployed server. Methods take samples by their position in the `pool`.

    With `witnesses`, which keeps what each success sent, no outcome is taken from the store.

    Attributes:
        pool: The test samples that rounds draw from.
        predictions: The server's clean class for every test sample.
        goals: For the pool, the class to reach or to leave.
        attackable: For the pool, whether a sample is not yet at its goal.
        shareable: Whether outcomes are fixed, so that each is found only once.
        deployed: The user's own top, if its decisions are the server's. A success counts only if
            that decides alike.
        refuted: The test samples with a success that did not count for this reason.
        student: Gives the top's `Student`, which is trained when it is first needed.
    """

    @torch.no_grad()
    def __init__(
        self,
        victim: Victim,
        server: Server,
        attack: Attack,
        threat: Threat,
        settings: RoundSettings,
        witnesses: Witnesses | None = None,
    ) -> None:
        check_budget(attack, threat)
        threat.check_target(victim.classes)
        if attack.white_box and not victim.top.differentiable:
            raise UserError("The white-box attack needs a top model that is a torch module.")
        space = Space(victim, threat)
        self.victim = space.victim
        self.server = server
        self.settings = settings
        self.witnesses = witnesses
        self.deployed = victim.deployed if server.lets_the_top_decide else None
        self.refuted: set[int] = set()
        self.student = lru_cache(partial(Student, self.victim, settings.attack_seed))
        self._works_ahead = True
        self.chunk = settings.chunk or _automatic_chunk(victim.embeddings)
        count = len(victim.labels)
        self.pool = np.arange(count)
        if settings.pool is not None and settings.pool < count:
            drawn = np.random.default_rng([settings.pool_seed, 0]).permutation(count)
            self.pool = np.sort(drawn[: settings.pool])
        self._clean = self.victim.embeddings[self.pool]
        # Offset, so that the server's noise is not the attack's.
        noise = torch.Generator(victim.embeddings.device).manual_seed(settings.attack_seed + 2**31)
        self._server_key = self._deploy(server, noise)
        self.predictions = self._predict(server, self._server_key)
        self._aim(attack, space)

    def _aim(self, attack: Attack, space: Space) -> None:
        """Set all that depends on the attack, the threat or the pool."""
        victim = self.victim
        settings = self.settings
        threat = space.threat
        self.attack = attack
        self.threat = threat
        self.space = space
        self.arms = space.arms
        self.range = threat.range_over(settings.pool)
        self.shareable = has_fixed_outcomes(attack, self.server, threat, settings)
        self.independent = vars(type(attack)).get("independent", False)
        device = victim.embeddings.device
        self.patience = GPU_PATIENCE if self.independent and device.type != "cpu" else 1
        self.goals = threat.goals(victim.labels, victim.classes, settings.pool_seed)[self.pool]
        self._goals = torch.as_tensor(self.goals, dtype=torch.int64, device=device)
        self.attackable = (self.predictions[self.pool] == self.goals) != threat.targeted
        self.store = self._open_store()
        remembered_arms = max(1, REMEMBERED_OUTCOMES // len(self.pool))
        self._known = lru_cache(remembered_arms)(self._no_outcomes)
        attack.reset()
        self._generator = _attack_generator(settings.attack_seed)

    def variant(self, attack: Attack, threat: Threat, witnessed: bool = True) -> "Attacker":
        """Another attack on the same pool and server, under a threat of the same reach."""
        check_budget(attack, threat)
        other = copy.copy(self)
        other.witnesses = self.witnesses if witnessed else None
        other._works_ahead = False
        if self.deployed is not None:
            other._server_key = None  # the store would not tell what was refuted
        other._aim(attack, Space(self.victim, threat, self.space.betas))
        return other

    def on(self, pool: np.ndarray, threat: Threat, betas: torch.Tensor | None = None) -> "Attacker":
        """The same attack on these test samples, under a threat with the same clip."""
        other = copy.copy(self)
        other.pool = pool
        other._clean = self.victim.embeddings[pool]
        other._aim(self.attack, Space(self.victim, threat, betas))
        return other

    def guided(self) -> "Attacker":
        """One whose variants get the student's scores, with the top's own decisions."""
        other = copy.copy(self)
        other.server = copy.copy(self.server)
        other.server.top = Top(self.student())
        other._server_key = None
        return other

    def undefended_predictions(self) -> np.ndarray:
        if self.server.is_undefended:
            return self.predictions
        plain = Server()
        return self._predict(plain, self._deploy(plain, self.server.generator))

    @torch.no_grad()
    def _predict(self, server: Server, key: str | None) -> np.ndarray:
        """The clean class of every test sample. Dear on a large model, so stored if it can be."""

        def predict() -> cache.Arrays:
            with full_precision():
                classes = decisions(server, self.victim.embeddings, self.chunk)
            return {"classes": classes.cpu().numpy()}

        return cache.cached_arrays("predictions", key, predict)["classes"]

    def outcomes(self, arm: int, samples: np.ndarray, batch: np.ndarray | None = None) -> Outcomes:
        """Attack the samples, a chunk at a time. One that is named twice is attacked once.

        Where an outcome is fixed, a run finds it once: so which samples are attacked together
        follows from the run's settings, and not from what the store holds. `batch` is the whole
        round, with the samples that need no attack.
        """
        known = self._known(arm) if self.shareable else self._no_outcomes(arm)
        distinct = samples[np.sort(np.unique(samples, return_index=True)[1])]
        missing = distinct[known.queries[distinct] == UNKNOWN]
        for start in range(0, len(missing), self.chunk):
            part = missing[start : start + self.chunk]
            if self.range == "batch":
                found = self._attack(arm, part, samples if batch is None else batch)
            else:
                found = self._find(arm, part)
            known.success[part] = found.success
            known.queries[part] = found.queries
        return Outcomes(known.success[samples], known.queries[samples])

    @property
    def rounds_at_once(self) -> int:
        """How many rounds `outcomes_of_rounds` takes at little more than the cost of one."""
        attack_repeats = self.independent and not self.attack.has_memory
        server_repeats = self._server_key is not None
        # These would keep the successes of rounds that the bandit gives to another arm.
        keeps_successes = self.witnesses is not None or self.deployed is not None
        if self.range != "batch" or not attack_repeats or not server_repeats or keeps_successes:
            return 1
        return max(1, self.chunk // PROBES_PER_SAMPLE // self.settings.batch_size)

    def outcomes_of_rounds(self, arm: int, batches: Sequence[np.ndarray]) -> list[Outcomes]:
        """For each batch, those of its attackable samples, under the range of that batch."""
        stacked = np.stack(batches)
        attackable = self.attackable[stacked]
        samples = stacked[attackable]
        if len(batches) == 1 or not len(samples):
            return [self.outcomes(arm, batch[self.attackable[batch]], batch) for batch in batches]
        rounds = attackable.nonzero()[0]
        found = self._attack(arm, samples, stacked[rounds])
        parts = [rounds == number for number in range(len(batches))]
        return [Outcomes(found.success[part], found.queries[part]) for part in parts]

    def _no_outcomes(self, arm: int) -> Outcomes:
        return Outcomes(np.zeros(len(self.pool), bool), np.full(len(self.pool), UNKNOWN))

    def _find(self, arm: int, samples: np.ndarray) -> Outcomes:
        """From the store where it has them."""
        if self.store is None:
            return self._attack(arm, samples)
        if not self.independent:
            return self.store.get_batch(arm, samples, partial(self._attack, arm))
        # A step on a few samples takes as long as one on many, so work ahead while that is cheap.
        batch = min(2 * len(samples), self.chunk // PROBES_PER_SAMPLE)
        ahead = np.flatnonzero(self.attackable) if self._works_ahead else None
        return self.store.get(arm, samples, partial(self._attack, arm), ahead=ahead, batch=batch)

    @torch.no_grad()
    def _attack(self, arm: int, samples: np.ndarray, batch: np.ndarray | None = None) -> Outcomes:
        members = self.arms.members(arm)
        rows = self.pool[samples]
        company = None
        if self.range != "sample":
            company = self._clean if batch is None else self._clean[batch]
        allowed = self.space.allowance(arm, rows, company, self.attack.white_box)
        columns = self.victim.columns(members)
        kind = WhiteBoxOracle if self.attack.white_box else Oracle
        oracle = kind(
            self.server,
            Inputs(self.server.top, self._clean[samples], columns, self.settings.fast),
            goals=self._goals[samples],
            classes=self.victim.classes,
            threat=self.threat,
            chunk=self.chunk,
            allowed=allowed,
            keys=torch.as_tensor(rows, device=self._goals.device),
            patience=self.patience,
            witnessed=self.witnesses is not None or self.deployed is not None,
        )
        if not self.attack.has_memory:
            self._generator = _attack_generator(self.settings.attack_seed)
        with full_precision():
            outcomes = oracle._verdict(self.attack.run(oracle, self._generator))
            if self.deployed is not None and outcomes.success.any():
                fallen = np.flatnonzero(outcomes.success)
                places = torch.as_tensor(fallen, device=columns.device)
                points = oracle._witnesses()[places, None]
                sent = allowed.sent(self._clean[samples], columns, places, points).squeeze(1)
                at_goal = self.deployed.decisions(sent) == self.goals[samples[fallen]]
                refuted = fallen[at_goal != self.threat.targeted]
                outcomes.success[refuted] = False
                self.refuted.update(rows[refuted].tolist())
            if self.witnesses is not None:
                self.witnesses.keep(
                    self.victim,
                    members,
                    rows,
                    success=outcomes.success,
                    allowed=allowed,
                    points=oracle._witnesses(),
                )
        return outcomes

    def _deploy(self, server: Server, noise: torch.Generator) -> str | None:
        """Returns the key under which the server's results are stored, if they can be."""
        key = self._key_of(server)
        is_users = key and holds_users_code(server, self.victim.top.model)
        server.deploy(self.victim.top, self.victim.training, noise)
        return checked(key, partial(self.probe_server, server)) if is_users else key

    def probe_server(self, server: Server | None = None) -> list[object]:
        """Its replies and their gradients, for some samples and for noisy copies of them."""
        server = server or self.server
        embeddings = self.victim.embeddings
        clean = embeddings[:: -(-len(embeddings) // ANSWERED_AGAIN)]
        columns = torch.arange(clean.shape[1], device=clean.device)
        samples = torch.arange(len(clean), device=clean.device)
        inputs = Inputs(server.top, clean, columns, fast=False)

        def reply(rows: torch.Tensor) -> torch.Tensor:
            server.begin(inputs)
            return server.reply(Queries(inputs, samples, (rows - clean).unsqueeze(1)))

        return responses(reply, [clean])

    def probe_attack(self) -> list[object]:
        """Every query of an attack on a few samples, and its outcomes."""
        sent: list[object] = []

        def reply(queries: Queries) -> torch.Tensor:
            sent.append(hashable(queries.offsets))
            return self.server.reply(queries)

        other = copy.copy(self)
        other.attack = copy.deepcopy(self.attack)
        other.attack.reset()
        other._generator = _attack_generator(self.settings.attack_seed)
        other.server = copy.copy(self.server)
        vars(other.server).update(reply=reply, begin=self.server.begin, scores=self.server.scores)
        with probing():
            outcomes = other._attack(0, np.flatnonzero(self.attackable)[:ATTACKED_AGAIN])
        return [sent, outcomes.success, outcomes.queries]

    def _key_of(self, server: Server) -> str | None:
        """A hash of all that determines the replies of a server that is not yet deployed."""
        victim = self.victim
        # A function may read anything, such as a remote model.
        if server.randomised or not self.settings.store or not victim.top.differentiable:
            return None
        training = victim.training() if server.may_read_training_data else None
        model = victim.top.model, victim.top.outputs, victim.decision, victim.embeddings.device.type
        return identify(Attacker, model, victim.embeddings, server, training)

    def _open_store(self) -> "OutcomeStore | None":
        if self._server_key is None or not self.shareable or self.witnesses is not None:
            return None
        samples = self._goals, self.pool, self.victim.widths
        settings = self.settings.attack_seed, self.settings.fast
        threat = self.threat, self.space.identity()
        key = identify(self._server_key, self.attack, threat, samples, settings)
        if holds_users_code(self.attack, self.threat):
            key = checked(key, self.probe_attack)
        return OutcomeStore(key, len(self.pool)) if key else None


class OutcomeStore:
    """What an attack without memory does to each sample, kept on disk and shared among runs.

    It has a file per arm with a slot per sample. `key` must name everything else that matters.
    """

    def __init__(self, key: str, samples: int) -> None:
        self.folder = cache.home() / "outcomes" / key
        self.samples = samples

    def get(
        self,
        arm: int,
        samples: np.ndarray,
        attack: Callable[[np.ndarray], Outcomes],
        ahead: np.ndarray | None = None,
        batch: int = 0,
    ) -> Outcomes:
        """The outcomes for distinct samples; `attack` is called for those not stored yet.

        If these are fewer than `batch`, unknown samples from `ahead` fill up the call.
        """
        path = self.folder / f"{arm}.safetensors"
        # Held while attacking, so that two jobs never do the same work.
        with cache.locked(path):
            known = cache.load_arrays(path) or {
                "success": np.zeros(self.samples, dtype=bool),
                "queries": np.full(self.samples, UNKNOWN, dtype=np.int32),
            }
            missing = np.sort(samples[known["queries"][samples] == UNKNOWN])
            if ahead is not None and 0 < len(missing) < batch:
                others = np.setdiff1d(ahead[known["queries"][ahead] == UNKNOWN], missing)
                missing = np.union1d(missing, others[: batch - len(missing)])
            if len(missing):
                fresh = attack(missing)
                known["success"][missing] = fresh.success
                known["queries"][missing] = fresh.queries
                cache.save_arrays(path, known)
        return Outcomes(known["success"][samples], known["queries"][samples].astype(np.int64))

    def get_batch(
        self, arm: int, samples: np.ndarray, attack: Callable[[np.ndarray], Outcomes]
    ) -> Outcomes:
        """For an attack whose outcomes may depend on the batch: only this very batch is reused."""
        name = f"{self.folder.name}/{arm}-{cache.digest(samples)[:32]}"
        return Outcomes(**cache.cached_arrays("outcomes", name, lambda: vars(attack(samples))))


def _attack_generator(seed: int) -> torch.Generator:
    """It draws as `seed` says, but does not tell it: a randomised server's seed follows from it."""
    state = torch.Generator().manual_seed(seed).get_state()
    state[:8] = 255  # where torch keeps `initial_seed()`
    return torch.Generator().set_state(state)


def _automatic_chunk(embeddings: torch.Tensor) -> int:
    rows = min(4096, max(64, CHUNK_VALUES // embeddings.shape[1]))
    return rows if embeddings.device.type == "cpu" else rows * GPU_CHUNK_FACTOR
