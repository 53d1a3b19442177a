"""What the validator has found, and how a failure in a user's code becomes a finding."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from vfl_repro.errors import UserError

Candidate = TypeVar("Candidate")
ABOUT_THE_GUESS = re.compile(
    "dtype|scalar type|Input type|not implemented for|as indices|(positional|keyword) argument"
)


class Findings:
    """A problem would make a number wrong, and stops the run. A note goes into the record."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A `UserError` ends the block alone, so that the checks after it still run."""
        try:
            yield
        except UserError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))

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
