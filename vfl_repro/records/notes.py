"""A note on a run: a sentence for people, with a kind and values for code.

Code never reads a note's text, so any note can be reworded. The kinds that code reads are here.
"""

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
