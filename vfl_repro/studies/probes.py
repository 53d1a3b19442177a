"""A probe of each of a job's parts that a user wrote. A finished job stands while they agree."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from vfl_repro.bandits.base import Arms, checked_choice
from vfl_repro.evasion.threat import Threat
from vfl_repro.studies.identity import users_parts
from vfl_repro.studies.job import Job, instantiate
from vfl_repro.support.probes import observed
from vfl_repro.support.settings import from_keys

if TYPE_CHECKING:
    from vfl_repro.evasion.rounds.attacker import Attacker
    from vfl_repro.evasion.victim import Victim

BANDIT_ROUNDS = 64  # beyond one for each arm, with which many bandits begin
MOST_BANDIT_ROUNDS = 500
# The config keys that each probe reads, beside its own. Jobs that agree in them share it.
OF_THE_MODEL = ("study", "dataset", "model", "device")
READS = {
    "bandit": ("dataset", "threat", "arms", "clients", "corrupt", "rounds"),
    "model": OF_THE_MODEL,
    "attack": (*OF_THE_MODEL, "threat"),
    "defense": (*OF_THE_MODEL, "threat", "secret"),
}
PLAIN = (bool, int, float, str, np.generic, np.ndarray)


class JobProbes:
    """Each probe builds a part of its own, so that the job's parts keep their state."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = job.config

    @cached_property
    def subject(self) -> Any:
        return self.job.subject()

    @cached_property
    def _study(self) -> Any:
        return self.job.study()

    def found(self) -> dict[str, str | None]:
        """What each part's probe finds. None for a part without one, such as a study."""
        known = self.job.loaded.setdefault("probes", {})
        found: dict[str, str | None] = {}
        for group in users_parts(self.config):
            if group not in READS or (group == "model" and self.job.takes_images):
                found[group] = None
                continue
            key = repr([group, *(self.config.get(name) for name in (group, *READS[group]))])
            if key not in known:
                known[key] = observed(getattr(self, f"_{group}"))
            found[group] = known[key]
        return found

    def _built(self, group: str) -> Any:
        return instantiate(group, self.config[group])

    def _bandit(self) -> object:
        """Its first rounds against made-up rewards, and the numbers that it then holds."""
        bandit = self._built("bandit")
        arms = self._arms()
        bandit.start(arms, np.random.default_rng(0))
        rewards = np.random.default_rng(1)
        played = []
        for _ in range(min(self.config["rounds"], arms.count + BANDIT_ROUNDS, MOST_BANDIT_ROUNDS)):
            arm = checked_choice(bandit)
            played.append([arm, bandit.status()])
            bandit.observe(arm, rewards.beta(1 + arm % 5, 3))
        state = {name: value for name, value in vars(bandit).items() if isinstance(value, PLAIN)}
        return played, state

    def _arms(self) -> Arms:
        if "threat" in self.config:
            threat = from_keys(Threat, self.config["threat"], "threat")
            untrusted = threat.corruptible([client.name for client in self.job.data().clients])
            return Arms(len(untrusted), threat.corrupt)
        if self.config.get("clients"):
            return Arms(self.config["clients"], self.config["corrupt"])
        return Arms(self.config["arms"], 1)

    def _model(self) -> object:
        from vfl_repro.auditing.examiner import probe_victim
        from vfl_repro.support.fingerprint import identify

        subject = self.subject
        state = identify(subject.model)
        if not subject.has_weights:
            return state, subject.fresh().probe(subject.data, subject.device)
        # A model that predicts need not be one that trains, so this part may fail.
        training = observed(lambda: subject.fresh().probe(subject.data, subject.device))
        return state, probe_victim(self._victim), training

    def _attack(self) -> object:
        from vfl_repro.evasion.server import Server
        from vfl_repro.support.fingerprint import identify

        attack = self._built("attack")
        return identify(attack), self._attacker(Server(), attack).probe_attack()

    def _defense(self) -> object:
        from vfl_repro.evasion.attacks.square import Square
        from vfl_repro.evasion.defenses.dropping import remaining
        from vfl_repro.evasion.server import Server
        from vfl_repro.support.fingerprint import identify

        defense = self._built("defense")
        state = identify(defense)
        if isinstance(defense, Server):
            return state, self._attacker(defense, Square()).probe_server()
        if self.job.takes_images:
            return state, _protected_gradients(defense)
        subject = self.subject
        if threat := getattr(self._study, "threat", None):
            if isinstance(threat, dict):
                threat = _audited_threat(threat, subject)
            defense = defense.against(threat, subject.names)
        if secret := self.config.get("secret"):
            defense = defense.aimed_at(secret)
        subject, rest = remaining(subject, defense)
        return state, subject.fresh().probe(subject.data, subject.device, [rest] if rest else [])

    @cached_property
    def _victim(self) -> "Victim":
        from vfl_repro.evasion.victim import victim_of

        return victim_of(self.subject.frozen(), self.subject.clients)

    def _attacker(self, server: Any, attack: Any) -> "Attacker":
        from vfl_repro.evasion.rounds.attacker import Attacker
        from vfl_repro.evasion.settings import RoundSettings

        threat = self._study.threat
        return Attacker(self._victim, server, attack, threat, RoundSettings(store=False))


def _audited_threat(keys: dict[str, Any], subject: Any) -> Any:
    from vfl_repro.auditing.scope import Scope

    scope = Scope(keys, subject.names, subject.is_built_in, subject.label_holder, subject.dropped)
    return scope.threat


def _protected_gradients(defense: Any) -> object:
    """A model of images is built only by its study, so these gradients are made up."""
    import torch

    from vfl_repro.support.fingerprint import responses

    if defense.overrides("differentiate"):
        raise NotImplementedError("this defence needs the model")

    def protect(gradient: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return defense.protect({"weight": gradient}, generator)["weight"]

    return responses(protect, [torch.linspace(-1e-3, 1e-3, 256).reshape(16, 16)])
