"""What every study measures: the data, and the model as frozen, fresh or newly trained."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch

from vfl_repro.data.tables.schema import Schema
from vfl_repro.data.types import Client, ImageSet, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import arrays_of, embed_all, in_order, take
from vfl_repro.federation.decision import HIGHEST, Decision, settle, stored_in
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Actor, Exchange, Listener
from vfl_repro.federation.guarantees import claims_guarantee, noise_seed
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.architecture import OwnArchitecture
from vfl_repro.federation.own.findings import users_code
from vfl_repro.federation.own.validator import Frozen, validate
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.support.randomness import stream_seed
from vfl_repro.support.runtime import full_precision, seeded

T = TypeVar("T")

CPU = torch.device("cpu")


@runtime_checkable
class Model(Protocol):
    """What the `_target_` of a model's YAML file builds. A `TrainedModel` is one.

    One that comes with its weights may hold them in `network`, a module with `bottoms` and `top`,
    whose architecture can then be trained afresh.
    """

    outputs: Any

    def federation(self, data: VerticalData, device: torch.device) -> Federation: ...

    def notes(self) -> list[str]: ...


def defenders_seed(seed: int) -> int:
    return stream_seed(seed, "defender")


def noise_of(defense: TrainingDefense, model: TrainedModel, data: VerticalData, seed: int) -> int:
    """The seed of a defence's draws. Trainings that share it end in the same weights."""
    if defense.protects == "decisions" and not claims_guarantee(defense):
        return model.seed  # its draws are no secret, and belong to the model
    return noise_seed(defense, defenders_seed(seed), data.train)


def deploy(federation: Federation, defense: TrainingDefense, train: Split) -> None:
    """Give a federation that was trained under `defense` the top that then decides."""
    bottoms = list(federation.bottoms)
    sent = partial(embed_all, bottoms, train.features, np.arange(len(train)), federation.device)
    federation.top.net = defense.calibrated(defense.deployed(federation.top.net), sent)


class Subject:
    """A model with its data, as a study gets them.

    Args:
        model: What the config group `model` built.
        data: The rows, split into `train`, `validation` and `test`, with a share for each client.
        device: Where the model runs.
        may_move: Whether to take the CPU for a model that does not run there.
        decision: How the model's scores become a class. `decide` sets it from a study's settings.

    Attributes:
        has_trees: Whether the top is an ensemble of trees, which cannot be trained afresh.
    """

    has_trees = False
    decision = HIGHEST
    stored_decision = HIGHEST  # that of an exported model

    def __init__(
        self,
        model: Model,
        data: VerticalData,
        device: torch.device,
        may_move: bool = False,
        decision: Decision = HIGHEST,
    ) -> None:
        self.decision = decision
        self.stored_decision = stored_in(getattr(getattr(model, "network", None), "top", None))
        self.may_move = may_move
        self.model = model
        self._data = data
        self.device = device
        self._frozen: dict[str, Frozen] = {}

    @property
    def data(self) -> VerticalData:
        return self._data

    @property
    def clients(self) -> tuple[Client, ...]:
        return self.data.clients

    @property
    def names(self) -> list[str]:
        return [client.name for client in self.clients]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.data.class_names

    @property
    def schema(self) -> Schema | None:
        return self.data.schema

    @property
    def label_holder(self) -> str | None:
        return self.data.label_holder

    @property
    def dropped(self) -> tuple[str, ...]:
        """The parties that the dataset has, and that the model does without."""
        return self.data.dropped

    @property
    def checksum(self) -> str:
        return self.data.checksum

    @property
    def notes(self) -> list[str]:
        """On the data and the decision. Each form of the model has its own."""
        return [*self.data.notes, *self._notes_on_decision()]

    def _notes_on_decision(self) -> list[str]:
        if self.positive is None or self.threshold is None:
            return []
        name = self.class_names[self.positive]
        text = f"A row is decided as {name!r} if its probability is at least {self.threshold:g}."
        if self.stored_decision.threshold is None:
            return [text]
        if self.stored_decision == self.decision:
            return [f"{text} That is the export's own threshold."]
        return [f"{text} The export itself decides at {self.stored_decision.threshold:g}."]

    @property
    def positive(self) -> int | None:
        """The class to catch: the one that was named, or else the rare one, if any is."""
        return self.decision.positive

    @property
    def threshold(self) -> float | None:
        """The least probability at which a row is positive. With None the highest class wins."""
        return self.decision.threshold

    def decide(self, positive: object, threshold: float | None) -> None:
        """Take the settings of these names. Every form of the model then decides by them."""
        self.decision = settle(
            positive,
            threshold,
            class_names=self.class_names,
            labels=self._test_labels,
            stored=self.stored_decision,
        )

    @property
    def _test_labels(self) -> np.ndarray:
        return self.data.test.labels

    @property
    def has_weights(self) -> bool:
        """Whether the model comes trained, where a `TrainedModel` is trained here."""
        return not isinstance(self.model, TrainedModel)

    @property
    def is_trained_here(self) -> bool:
        """Whether the frozen model comes from our own training on `data`."""
        return not self.has_weights

    @property
    def is_built_in(self) -> bool:
        ours = type(self.model).__module__.startswith("vfl_repro.")
        return ours and not hasattr(self.model, "network")

    def frozen(self, split: str = "test") -> Frozen:
        """The model as deployed, with its embeddings of this split. It is trained if need be."""
        if split not in self._frozen:
            freeze = partial(self._freeze, getattr(self.data, split))
            frozen = self._where_it_runs(freeze) if self.has_weights else freeze(self.device)
            self._frozen[split] = frozen
        return self._frozen[split].at(self.decision)

    def settle_device(self) -> None:
        """Try a user's model on a GPU before any study relies on `device`."""
        if self.device == CPU or self.is_built_in:
            return
        if self.has_weights:
            self.frozen()
            return

        def answer(device: torch.device) -> None:
            with seeded(0), users_code("The model failed: {}.".format):
                federation = self.fresh().build(self.data).to(device).eval()
                federation(take(self.data.train.features, np.arange(2), device))

        self._where_it_runs(answer)

    def _where_it_runs(self, check: Callable[[torch.device], T]) -> T:
        try:
            return check(self.device)
        except UserError as error:
            if self.device == CPU:
                raise
            found = check(CPU)  # which raises what is wrong on any device
            if not self.may_move:
                raise UserError(
                    f"The model runs on the CPU, but not on {self.device}. Use device=cpu, or keep "
                    f"its tensors in parameters and buffers, which can move. {error}"
                ) from error
        self.device = CPU
        return found

    def _freeze(self, rows: Split, device: torch.device) -> Frozen:
        federation = self.model.federation(self.data, device)
        if self.is_built_in:  # it needs no probes, which would slow a warm sweep
            frozen = self.freeze(federation, rows)
        else:
            frozen = validate(
                list(federation.bottoms),
                federation.top,
                rows.features,
                rows.labels,
                names=self.names,
                device=device,
                outputs="logits" if not self.has_weights else self.model.outputs,
                training=self.data.train.features,
                training_labels=self.data.train.labels,
                whole=getattr(self.model, "network", None) if self.has_weights else None,
            )
        return replace(frozen, notes=[*self.model.notes(), *frozen.notes])

    def freeze(self, federation: Federation, rows: Split) -> Frozen:
        """A federation that was trained here on `data`, with its embeddings of `rows`."""
        bottoms = list(federation.bottoms)
        with full_precision():
            embeddings = embed_all(bottoms, rows.features, np.arange(len(rows)), self.device)
        train = self.data.train
        return Frozen(
            bottoms=bottoms,
            top=federation.top,
            outputs="logits",
            test=rows,
            embeddings=embeddings,
            training=list(train.features),
            training_labels=train.labels,
            decision=self.decision,
        )

    def test_rows(self) -> Split:
        """Those of the frozen model, in the form that a fresh training takes."""
        return self.data.test

    def held_out_rows(self) -> Split:
        """Those of `for_choosing`, in the form that a fresh training takes."""
        return self.data.validation

    def for_choosing(self) -> tuple[Frozen, Split]:
        """The frozen model with the rows that a defence trains on, and others to choose it on."""
        frozen = self.frozen()
        rows = self.data.validation
        pairs = zip(rows.features, frozen.test.features, strict=True)
        typed = tuple(share.astype(arrays_of(like)[0].dtype, copy=False) for share, like in pairs)
        return frozen, Split(typed, rows.labels)

    def fresh(self) -> TrainedModel:
        """The architecture with its training settings. Its `build(data)` draws new weights."""
        if isinstance(self.model, TrainedModel):
            return self.model
        if not hasattr(self.model, "network"):
            raise UserError(
                "This model comes trained, without a way to train it again. Use model=own, or "
                "model=architecture."
            )
        join: Any = getattr(self.model, "join", "concat")
        return OwnArchitecture(self.model.network, self.model.outputs, join)

    def starting_point(self) -> TrainedModel | Federation:
        """From where a training goes on: a copy of the user's weights, or else the architecture."""
        model = self.fresh()
        if self.has_weights:
            assert isinstance(model, OwnArchitecture)
            return model.with_given_weights(self.data)
        return model

    def trained(
        self,
        defenses: Sequence[TrainingDefense | None] = (),
        listeners: Sequence[Listener] = (),
        actors: Sequence[Actor] = (),
        seed: int = 0,
        noise: int | None = None,
    ) -> Federation:
        """The architecture, trained from fresh weights on `data.train`, and frozen.

        Args:
            defenses: Those that the honest parties apply. None, as from `defense=none`, is skipped.
            listeners: Those that overhear the training.
            actors: The clients that cheat in it.
            seed: Draws the defences' noise. `model.seed` draws the weights and the batches.
            noise: The noise's own seed, such as `noise_of` gives, in the place of `seed`.
        """
        model = self.fresh()
        applied = [defense.deciding(self.decision) for defense in defenses if defense is not None]
        for defense in applied:
            model = defense.scheduled(model, self.data)
        noise = defenders_seed(seed) if noise is None else noise
        exchange = Exchange(applied, listeners, noise, actors=actors)
        federation = model.federation(self.data, self.device, exchange)
        for defense in reversed(applied):
            deploy(federation, defense, self.data.train)
        return federation

    @torch.no_grad()
    def predictions(self, federation: Federation, split: str = "test") -> np.ndarray:
        """The class that a trained federation gives each row of a split."""
        rows = getattr(self.data, split)
        batches = (take(rows.features, some, self.device) for some in in_order(len(rows)))
        scores = torch.cat([federation(batch) for batch in batches])
        return self.decision.classes(scores).cpu().numpy()

    def with_model(self, model: Model) -> Self:
        other = copy.copy(self)
        other.model = model
        other._frozen = {}
        return other


@dataclass(frozen=True)
class ImageSubject:
    """Whole images, with an architecture that is built for the tiles that a study cuts."""

    architecture: Any
    images: ImageSet
    device: torch.device
    schema = None

    @property
    def checksum(self) -> str:
        return self.images.checksum
