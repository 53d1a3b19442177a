"""Labelled reviews: IMDB's archive or folder, or a table with the same content."""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vfl_repro.data.names import find_column, loosely, tidy
from vfl_repro.data.readers.archives import members
from vfl_repro.errors import UserError

LABELS = {"neg": 0, "pos": 1, "negative": 0, "positive": 1, "0": 0, "1": 1}
SPLITS = {"train": True, "test": False}
REVIEW = re.compile(r"(?:^|/)(train|test)/(neg|pos)/[^/]+\.txt$")


class Review(NamedTuple):
    is_train: bool
    label: int
    text: str


def read_reviews(path: Path) -> list[Review]:
    """In an order that does not depend on the file's."""
    is_archive = path.is_dir() or re.search(r"\.(tar(\.\w+)?|tgz|zip)$", path.name.lower())
    return sorted(_from_files(path) if is_archive else _from_table(path))


def _from_files(path: Path) -> list[Review]:
    def place(name: PurePosixPath) -> re.Match[str] | None:
        return REVIEW.search(str(name))

    reviews = [
        Review(SPLITS[found[1]], LABELS[found[2]], tidy(content.decode(errors="replace")))
        for name, content in members(path, lambda name: bool(place(name)))
        if (found := place(name))
    ]
    if not reviews:
        raise UserError(
            f"{path} has no {{train,test}}/{{neg,pos}}/*.txt. Give IMDB's aclImdb folder."
        )
    return reviews


def _from_table(path: Path) -> list[Review]:
    from vfl_repro.data.readers.table import read_table

    grid = read_table(path, "label")
    names = list(grid.cells.columns)
    split, label, text = (
        grid.text(find_column(name, names, "dataset=imdb", grid.source))
        for name in ("split", "label", "text")
    )
    meanings = []
    for cells, known in ((split, SPLITS), (label, LABELS)):
        meaning = cells.map(_plain).map(known)
        if meaning.isna().any():
            line = meaning.isna().idxmax()
            raise UserError(
                f"{grid.where(line, cells.name)}: {cells[line][:60]!r} is not known. "
                f"Use one of: {', '.join(known)}."
            )
        meanings.append(meaning.tolist())
    return [Review(*row) for row in zip(*meanings, text.tolist(), strict=True)]


def _plain(cell: str) -> str:
    """One spelling for "Train." and "train", and for "1.0" and "1"."""
    try:
        return f"{float(cell):.15g}"
    except ValueError:
        return loosely(cell)
