"""Several defences as one, under which one model is trained."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Generator, Tensor, nn

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import widths
from vfl_repro.federation.decision import Decision
from vfl_repro.federation.defense import Gradients, Guarantee, Plan, Received, TrainingDefense
from vfl_repro.federation.modules import Federation

if TYPE_CHECKING:
    from vfl_repro.federation.trained import TrainedModel

# What only one part can do, by the method that does it.
EXCLUSIVE = {
    "deployed": "each trains the top in its own way",
    "answers": "each makes the decision in its own way",
    "proved": "each has a proof of its own",
}


class Combined(TrainingDefense):
    """Defences that act together in one training, and in the model that it leaves.

    They act by their `stage`, so the order in which they are given does not matter. An ε or a proof
    is kept only if its part says that it holds beside each of the others.

    Args:
        parts: The defences. Two that cannot work together raise a `UserError`.
    """

    def __init__(self, parts: Iterable[TrainingDefense]) -> None:
        if not isinstance(parts, Iterable) or isinstance(parts, str):
            raise UserError("Combined takes a list of defences.")
        single = [part for given in parts for part in _checked(given).parts]
        self._parts = tuple(sorted(single, key=_place))
        for first, second in combinations(self._parts, 2):
            if reason := _clash(first, second):
                raise UserError(
                    f"{first.title} and {second.title} cannot be combined: {reason}. Use one of "
                    "them."
                )
        aims = {part.protects for part in single}
        self.protects = aims.pop() if len(aims) == 1 else None
        self.notes = tuple(dict.fromkeys(note for part in self._parts for note in part.notes))
        self.hides_indices = any(part.hides_indices for part in single)
        self.sends_gradients = all(part.sends_gradients for part in single)
        self.abstains = any(part.abstains for part in single)
        self.replaces_top = any(part.replaces_top for part in single)
        self.stops_early = any(part.stops_early for part in single)
        wants_last_epoch = any(part.keeps_last_epoch for part in single)
        self.keeps_last_epoch = wants_last_epoch and not self.stops_early
        self._loss_of = self._part_with_loss()

    def __repr__(self) -> str:
        return f"Combined({list(self.parts)!r})"

    @property
    def parts(self) -> tuple[TrainingDefense, ...]:
        return self._parts

    @property
    def title(self) -> str:
        return "+".join(part.title for part in self.parts)

    @property
    def suits(self) -> tuple[str, ...]:  # type: ignore[override]
        """What every part can be measured on."""
        named = dict.fromkeys(asset for part in self.parts for asset in part.suits)
        return tuple(asset for asset in named if all(asset in part.suits for part in self.parts))

    @property
    def can_be_audited(self) -> bool:
        return all(part.can_be_audited for part in self.parts)

    @property
    def filters(self) -> bool:
        return any(part.filters for part in self.parts)

    def overrides(self, method: str) -> bool:
        return any(part.overrides(method) for part in self.parts)

    def _part_with(self, method: str) -> TrainingDefense:
        return next((part for part in self.parts if part.overrides(method)), TrainingDefense())

    def _part_with_loss(self) -> TrainingDefense:
        return next(filter(_needs_its_loss, self.parts), self._part_with("loss"))

    def aimed_at(self, asset: str) -> Self:
        return type(self)(part.aimed_at(asset) for part in self.parts)

    def deciding(self, decision: Decision) -> Self:
        parts = [part.deciding(decision) for part in self.parts]
        is_unchanged = all(new is old for new, old in zip(parts, self.parts, strict=True))
        return self if is_unchanged else type(self)(parts)

    def against(self, threat: Any, names: Sequence[str]) -> Self:
        """A part that trains against an attacker is left out if no attacker is left."""
        bound = []
        for part in self.parts:
            if threat is None:
                bound += [] if part.needs_attacker else [copy.copy(part)]
            else:
                bound.append(part.against(threat, names))
                threat, names = part.leaves(threat, names)
        return type(self)(bound)

    def scheduled(self, model: "TrainedModel", data: VerticalData) -> "TrainedModel":
        for part in self.parts:
            model = part.scheduled(model, data)
        return model

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        device = federation.device
        for part in self.parts:
            # An earlier part may have changed what the clients send.
            plan = replace(plan, widths=widths(federation, plan.data.train))
            federation = part.adapt(federation, plan).to(device)
        return federation

    def protect_labels(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        for part in self.parts:
            labels = part.protect_labels(labels, generator)
        return labels

    def protect_embedding(self, embedding: Tensor, client: int, generator: Generator) -> Tensor:
        for part in self.parts:
            embedding = part.protect_embedding(embedding, client, generator)
        return embedding

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor | None:
        found = [part.client_loss(features, embedding, client) for part in self.parts]
        terms = [term for term in found if term is not None]
        return sum(terms[1:], terms[0]) if terms else None

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        return self._loss_of.loss(top, received, generator)

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        for part in self.parts:
            gradient = part.protect_gradient(gradient, labels, client, generator)
        return gradient

    def differentiate(
        self,
        federation: Federation,
        features: Sequence[Tensor],
        labels: Tensor,
        generator: Generator,
    ) -> tuple[Gradients, Tensor] | None:
        part = self._part_with("differentiate")
        return part.differentiate(federation, features, labels, generator)

    def protect(self, gradients: Gradients, generator: Generator) -> Gradients:
        for part in self.parts:
            gradients = part.protect(gradients, generator)
        return gradients

    def deployed(self, top: nn.Module) -> nn.Module:
        return self._part_with("deployed").deployed(top)

    def calibrated(self, top: nn.Module, sent: Callable[[], Sequence[Tensor]]) -> nn.Module:
        for part in self.parts:
            top = part.calibrated(top, sent)
        return top

    def answers(self, top: nn.Module, embeddings: Tensor) -> Tensor:
        return self._part_with("answers").answers(top, embeddings)

    def proved(self, top: nn.Module, embeddings: Tensor, party: int) -> Tensor | None:
        prover = self._part_with("proved")
        return None if self._voiding(prover) else prover.proved(top, embeddings, party)

    def guarantee(self) -> Guarantee | None:
        return self.guarantee_for(self.protects)

    def guarantee_for(self, secret: str | None) -> Guarantee | None:
        for part in self.parts:
            guarantee = part.guarantee_for(secret)
            if guarantee is None:
                continue
            if guarantee.epsilon is not None and (other := self._voiding(part)):
                reason = f"that of {part.title} is not known to hold beside {other.title}"
                return Guarantee(None, f"There is no ε: {reason}.")
            return guarantee
        return None

    def _voiding(self, promising: TrainingDefense) -> TrainingDefense | None:
        """A part beside which the promise of this one may fail."""
        others = (part for part in self.parts if part is not promising)
        return next((part for part in others if not promising.keeps_promise_with(part)), None)


def combination(defense: Any) -> Any:
    """A list of defences as one: None, its only defence, or a `Combined`. Others stay as given."""
    if not isinstance(defense, list | tuple):
        return defense
    given = [part for part in defense if part is not None]
    if len(given) > 1:
        return Combined(given)
    return given[0] if given else None


def from_config(**parts: Any) -> Any:
    """What `defense=[a,b]` builds. Each key is an option's name, and `none` has built nothing."""
    return combination([part for part in parts.values() if part != {}])


def split_off(defense: Any, kind: type[Any]) -> tuple[Any, TrainingDefense | None]:
    """The part of this `kind`, and all the others as one defence. Either may be None."""
    parts = defense.parts if isinstance(defense, TrainingDefense) else ()
    found = next((part for part in parts if isinstance(part, kind)), None)
    if found is None:
        return None, defense
    return found, combination([part for part in parts if part is not found])


def _checked(part: object) -> TrainingDefense:
    if isinstance(part, TrainingDefense):
        return part
    if isinstance(part, str):
        raise UserError(
            f"defense={part!r} is a name. Give an object: vfl_repro.inference.LabelDP()."
        )
    if isinstance(part, type):
        raise UserError(f"{part.__name__} is a class. Give an object: {part.__name__}().")
    raise UserError(
        f"{type(part).__name__} cannot be combined: only defences that act in training or change "
        "the trained model can. Measure it alone."
    )


def _place(part: TrainingDefense) -> tuple[int, str, str]:
    return part.stage, type(part).__qualname__, type(part).__module__


def _needs_its_loss(part: TrainingDefense) -> bool:
    return part.overrides("loss") and not part.loss_is_optional


def _clash(first: TrainingDefense, second: TrainingDefense) -> str | None:
    """Why two defences cannot act in one training, if they cannot."""
    pair = (first, second)
    if type(first) is type(second):
        return "they are the same defence"
    if all(part.replaces_top for part in pair):
        return "each replaces the top"
    if all(map(_needs_its_loss, pair)):
        return "each has a loss of its own"
    if all(part.filters for part in pair):
        return "each filters what the clients send"
    for method, reason in EXCLUSIVE.items():
        if all(part.overrides(method) for part in pair):
            return reason
    for part in pair:
        if part.overrides("differentiate"):
            return f"{part.title} computes the gradients in its own way"
    return first.clash_with(second) or second.clash_with(first)
