"""The private side of a training in which a party cheats, beside its honest twin."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vfl_repro.backdoor.limits import ValidFeatures
from vfl_repro.backdoor.monitor import Monitor
from vfl_repro.backdoor.settings import Threat
from vfl_repro.backdoor.view import BackdoorAttack, PartyView, Trigger
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import batch_count
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Actor, Message, rows_that_differ
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.training import under
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import State, as_arrays, as_tensors
from vfl_repro.support.fingerprint import holds_users_code, identify
from vfl_repro.support.identity import code_identity
from vfl_repro.support.randomness import numpy_stream, stream_seed, torch_stream


@dataclass(frozen=True)
class Trained:
    """A frozen `federation`, with the copy of the `defense` that its training left layers in."""

    federation: Federation
    defense: TrainingDefense


@dataclass(frozen=True)
class Poisoned(Trained):
    """What a training with a cheat leaves.

    Args:
        trigger: The attack's.
        altered: The training rows that it altered.
        sent: The last embedding that the server got for each of them.
        jumps: (epochs, clients): the rows that the monitor saw jump.
        took_effect: Whether the epoch that was kept came after the first altered row.
    """

    trigger: Trigger
    altered: Tensor
    sent: Tensor
    jumps: Tensor
    took_effect: bool


class Poisoner(Actor):
    """Stands between the exchange and an attack, which gets plain values and private row numbers.

    A split's own order would give labels away.
    """

    def __init__(
        self,
        attack: BackdoorAttack,
        threat: Threat,
        numbering: Tensor,
        *,
        rounds_per_epoch: int,
        valid: ValidFeatures | None,
    ) -> None:
        super().__init__(threat.party, threat.budget(len(numbering)))
        self.attack = attack
        self.numbering = numbering
        self.rounds_per_epoch = rounds_per_epoch
        self.valid = valid
        self.first_epoch: int | None = None  # in which it altered a row, counted from 0
        self.sent: dict[int, Tensor] = {}
        self._altered_now: Tensor | None = None

    def change_features(self, message: Message[Tensor]) -> Tensor:
        return self._poisoned(message) if self.valid else message.value

    def change_embedding(self, message: Message[Tensor]) -> Tensor:
        return message.value if self.valid else self._poisoned(message)

    def on_embedding(self, message: Message[Tensor]) -> None:
        assert message.samples is not None
        if self._altered_now is not None:
            rows = message.samples[self._altered_now].tolist()
            self.sent.update(zip(rows, message.value.cpu()[self._altered_now], strict=True))

    def on_gradient(self, message: Message[Tensor]) -> None:
        self.attack.hear(*self._when_and_which(message), message.value.float().cpu())

    def _when_and_which(self, message: Message[Tensor]) -> tuple[int, Tensor]:
        assert message.samples is not None
        return message.round // self.rounds_per_epoch, self.numbering[message.samples]

    def _poisoned(self, message: Message[Tensor]) -> Tensor:
        epoch, rows = self._when_and_which(message)
        values = message.value.reshape(len(rows), -1)
        honest = values.detach()
        wanted = self.attack.poison(epoch, rows, honest.cpu().clone())
        if not (isinstance(wanted, Tensor) and wanted.shape == honest.shape):
            raise UserError(
                f"{type(self.attack).__name__}.poison must return a tensor of the shape that it "
                f"gets, {tuple(honest.shape)}."
            )
        wanted = wanted.detach().to(honest)
        self._altered_now = None
        if wanted.equal(honest):
            return message.value
        if self.valid:
            wanted = self.valid.nearest(wanted, honest)
        altered = rows_that_differ(wanted, honest)
        self._altered_now = altered.cpu()
        if self.first_epoch is None:
            self.first_epoch = epoch
        # The bottom goes on learning from the rows that it sends honestly.
        return torch.where(altered.unsqueeze(1), wanted, values).view_as(message.value)


class Twins:
    """The trainings of one architecture under one defence: the honest one, and any with a cheat.

    They all have the same first weights, batches and noise. `seed` draws the defence's, unless
    `noise` gives that one's own seed.
    """

    def __init__(
        self, subject: Subject, defense: TrainingDefense, seed: int, noise: int | None = None
    ) -> None:
        if defense.hides_indices:
            raise UserError(
                "This defence hides which rows a batch holds, but a client must know them to embed "
                "them. Use another defence."
            )
        self.subject = subject
        self.defense = defense
        self.seed = seed
        self.noise = noise
        self.model = defense.scheduled(subject.fresh(), subject.data)
        self.epochs = self.model.epochs_for(subject.data)

    @cached_property
    def honest(self) -> Trained:
        defense = copy.deepcopy(self.defense)
        return Trained(self.subject.trained([defense], seed=self.seed, noise=self.noise), defense)

    def poisoned(
        self, attack: BackdoorAttack, threat: Threat, valid: ValidFeatures | None
    ) -> Poisoned:
        """`valid` is None unless the trigger is in the features."""
        key = self._key(attack, threat)
        arrays = cache.cached_arrays(
            "weights", key, lambda: as_arrays(self._train(attack, threat, valid))
        )
        state = as_tensors(arrays)
        trained = copy.deepcopy(self.honest)
        trained.federation.load_state_dict(under("weights/", state))
        return Poisoned(
            trained.federation,
            trained.defense,
            trigger=Trigger(**under("trigger/", state)),
            altered=state["altered"],
            sent=state["sent"],
            jumps=state["jumps"],
            took_effect=bool(state["took_effect"]),
        )

    def _key(self, attack: BackdoorAttack, threat: Threat) -> str | None:
        """So all defences that leave the training alone share one. A user's attack always runs."""
        if holds_users_code(attack):
            return None
        # The twin's weights show how a user's model and defence behave now.
        weights = as_arrays(self.honest.federation.state_dict())
        task = identify(self.model, self.subject.data, self.defense, self.seed, attack, threat)
        return task and cache.digest(task, weights, code_identity([__name__]))

    def _train(self, attack: BackdoorAttack, threat: Threat, valid: ValidFeatures | None) -> State:
        data = self.subject.data
        rows = len(data.train)
        order = numpy_stream(threat.seed, "private numbering").permutation(rows)
        attack = copy.deepcopy(attack)
        attack.begin(self._view(threat, order, valid))
        poisoner = Poisoner(
            attack,
            threat,
            torch.from_numpy(np.argsort(order)),
            rounds_per_epoch=batch_count(rows, self.model.batch_size),
            valid=valid,
        )
        monitor = Monitor(len(data.clients), rows, self.epochs)
        defenses = [copy.deepcopy(self.defense)]
        federation = self.subject.trained(defenses, [monitor], [poisoner], self.seed, self.noise)
        if not isinstance(attack.trigger, Trigger):
            raise UserError(f"{type(attack).__name__} must set its `trigger` to a Trigger.")
        first = poisoner.first_epoch
        kept = federation.kept_epoch or self.epochs
        trigger = {name: part for name, part in vars(attack.trigger).items() if part is not None}
        return {
            **{f"weights/{name}": value for name, value in federation.state_dict().items()},
            **{f"trigger/{name}": part for name, part in trigger.items()},
            "altered": torch.tensor(list(poisoner.sent), dtype=torch.int64),
            "sent": torch.stack(list(poisoner.sent.values())) if poisoner.sent else torch.zeros(0),
            "jumps": monitor.jumps,
            "took_effect": torch.tensor(first is not None and kept > first),
        }

    def _view(self, threat: Threat, order: np.ndarray, valid: ValidFeatures | None) -> PartyView:
        """The attack's row n is the training split's `order[n]`."""
        data = self.subject.data
        features = data.train.features[threat.party][order]
        of_target = np.flatnonzero(data.train.labels[order] == threat.target)
        # Drawn apart from the order, or a known row would tell that all before it are of others.
        known = numpy_stream(threat.seed, "known rows").permutation(of_target)[: threat.known_rows]
        is_image = features.ndim > 2
        if is_image:
            features = features.reshape(len(order), -1)
        columns = valid.columns if valid else [[place] for place in range(features.shape[1])]
        return PartyView(
            features=features,
            columns=copy.deepcopy(columns),
            is_image=is_image,
            known=torch.from_numpy(known),
            budget=threat.budget(len(order)),
            alters=threat.trigger,
            classes=len(data.class_names),
            epochs=self.epochs,
            generator=torch_stream(stream_seed(threat.seed, "attacker"), "backdoor"),
        )
