"""Data without some of its parties."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from vfl_repro.data.types import Split, VerticalData

T = TypeVar("T")


@dataclass(frozen=True)
class KeptParties:
    """The `names` of all the parties, and the numbers from 0 of those that are `kept`."""

    names: tuple[str, ...]
    kept: tuple[int, ...]

    @property
    def dropped(self) -> list[str]:
        return [name for number, name in enumerate(self.names) if number not in self.kept]

    @property
    def note(self) -> str:
        return (
            f"The model does without {', '.join(self.dropped)}. Nothing is sent to a party that is "
            "dropped, and nothing of it reaches a decision."
        )

    def left(self, each: Sequence[T]) -> list[T]:
        """Of one item for each party."""
        return [each[number] for number in self.kept]

    def split(self, split: Split) -> Split:
        return Split(tuple(self.left(split.features)), split.labels)

    def data(self, data: VerticalData) -> VerticalData:
        """It keeps the whole schema, by which the same files give the same rows again."""
        holder = None if data.label_holder in self.dropped else data.label_holder
        return replace(
            data,
            train=self.split(data.train),
            validation=self.split(data.validation),
            test=self.split(data.test),
            clients=tuple(self.left(data.clients)),
            label_holder=holder,
            dropped=(*data.dropped, *self.dropped),
        )
