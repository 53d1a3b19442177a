"""A note on a run: a sentence for people, with a kind and values for code.

Code never reads a note's text, so any note can be reworded. The kinds that code reads are here.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Self

REMARK = "remark"  # the kind of any plain text
PARTIAL_DATA = "partial_data"  # only a part of a published dataset could be had
# Other data in the place of the published. Values: the dataset that it `replaces`, and its `name`.
STAND_IN = "stand_in"
PROTOCOL = "protocol"  # what the authors' protocol changed
TRAINING = "training"  # how the model was trained
OWN_TOP = "own_top"  # about the weights of a user's top, which a new training discards
HINT = "hint"  # how to get a figure that this run lacks


class Note(str):
    """A sentence that also has a `kind` and JSON-like `values`.

    The value `caption` is how a figure of many runs says it, without what differs among them.
    """

    kind: str
    values: dict[str, Any]

    def __new__(cls, text: str, kind: str = REMARK, **values: Any) -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        note.values = values
        return note


def as_note(text: str) -> Note:
    return text if isinstance(text, Note) else Note(text)


def store_notes(notes: Iterable[str]) -> dict[str, Any]:
    """Two keys for a JSON file: the texts, and in the same order each one's kind and values."""
    typed = [as_note(note) for note in notes]
    return {
        "notes": [str(note) for note in typed],
        "note_kinds": [{"kind": note.kind, "values": note.values} for note in typed],
    }


def load_notes(stored: Mapping[str, Any]) -> list[str]:
    """The notes in the content of a JSON file that has the keys of `store_notes`."""
    pairs = zip(stored["notes"], stored["note_kinds"], strict=True)
    return [Note(text, about["kind"], **about["values"]) for text, about in pairs]
