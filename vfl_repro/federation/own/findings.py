"""What the validator finds, and the probes that a bottom and a top must both pass."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from vfl_repro.errors import UserError
from vfl_repro.federation.privacy import UNCHANGED, Answer, batch_effect, gap
from vfl_repro.records.notes import Note

Candidate = TypeVar("Candidate")
ABOUT_THE_GUESS = re.compile(
    "dtype|scalar type|Input type|not implemented for|as indices|(positional|keyword) argument"
)

# As shares of how much the outputs vary. A batch's size changes the order of sums, a repeat not.
SAME_CALL = 1e-4
SAME_SAMPLE = 2e-3
WRONG = 5e-2


class Findings:
    """A problem would make a number wrong, and stops the run. A note goes into the record.

    `unsteady` names the parts whose answer for a sample is not fixed, which rules out a proof.
    """

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.unsteady: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A `UserError` ends the block alone, so that the checks after it still run."""
        try:
            yield
        except UserError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))

    @contextmanager
    def of_kind(self, kind: str) -> Iterator[None]:
        """Give this kind to the notes that the block adds."""
        first = len(self.notes)
        yield
        self.notes[first:] = [Note(text, kind) for text in self.notes[first:]]

    def refuse_if_any(self) -> None:
        if len(self.problems) == 1:
            raise UserError(self.problems[0])
        if self.problems:
            lines = "".join(f"\n- {problem}" for problem in self.problems)
            raise UserError(f"The model and its data have {len(self.problems)} problems:{lines}")


def _speaks_for_itself(error: Exception) -> bool:
    own = isinstance(error, UserError | MemoryError | torch.OutOfMemoryError)
    return own or "can't allocate memory" in str(error)


@contextmanager
def users_code(message: Callable[[str], str]) -> Iterator[None]:
    """Whatever the block raises becomes a `UserError` with `message(cause)`."""
    try:
        yield
    except Exception as error:
        if _speaks_for_itself(error):
            raise
        # TorchScript puts a traceback of its own before the cause.
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1].rstrip(".")
        raise UserError(message(cause)) from error


def first_that_works(
    candidates: Iterable[Candidate], attempt: Callable[[Candidate], object]
) -> Candidate:
    """The first for which `attempt` raises nothing. Failing that, the most telling error."""
    errors = []
    for candidate in candidates:
        try:
            attempt(candidate)
        except Exception as error:
            if _speaks_for_itself(error):
                raise
            errors.append(error)
        else:
            return candidate
    # Several types and signatures were tried, so an error about one is seldom the cause.
    raise next((error for error in errors if not ABOUT_THE_GUESS.search(str(error))), errors[0])


def spread_out(samples: int, count: int) -> np.ndarray:
    """`count` rows from all over the data, which may be sorted by class."""
    return np.linspace(0, samples - 1, count).round().astype(np.int64)


def repeats_itself(answer: Answer, count: int) -> bool:
    rows = np.arange(count)
    first = answer(rows)
    return all(gap(first, answer(rows)) <= SAME_CALL for _ in range(2))


def check_batches(answer: Answer, count: int, what: str, found: Findings) -> None:
    # From the end and backwards, since a recurrence along the batch leaves its first rows alone.
    difference = batch_effect(answer, count, kept=range(count)[:-4:-1])
    if difference > WRONG:
        raise UserError(
            f"{what} gives a sample an answer that depends on the other samples in its batch. "
            "Look for batch norm without running statistics, a mean or softmax over axis 0, or a "
            "sequence layer without batch_first=True."
        )
    # In a batch of the same size the sums keep their order, so a far smaller effect shows.
    company = batch_effect(answer, count, kept=range(2), others=[0] * (count - 2))
    if difference > SAME_SAMPLE or company > UNCHANGED:
        found.unsteady.append("answers that depend on the batch")
    if difference > SAME_SAMPLE:
        found.notes.append(
            f"{what} answers a little differently in another batch, as quantised models do. That "
            "noise can mislead an attack, so also audit the model in float32."
        )


def takes_one_row(answer: Answer, count: int) -> bool:
    """`squeeze()` drops the axis of a lone sample, and what follows may fail or misread it."""
    everyone = answer(np.arange(count))
    try:
        return gap(everyone[:1], answer(np.arange(1)), everyone) <= SAME_SAMPLE
    except Exception:
        return False
