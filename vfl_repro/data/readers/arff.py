"""Weka's ARFF format.

SciPy's reader takes no strings, sparse rows or letters beyond ASCII, and no quoted value unless
the first row has one. Here the values stay text, and are understood like those of any table.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from vfl_repro.data import limits
from vfl_repro.data.names import tidy
from vfl_repro.data.tables.grid import Grid, Row, build_grid
from vfl_repro.errors import UserError

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
TOKEN = re.compile(rf"""{QUOTED}|[^\s,{{}}%'"][^\s,{{}}%]*+|%.*|\S""")
NUMERIC = ("numeric", "real", "integer")
TEXT = ("string", "date")

Tokens = Iterator[tuple[int, list[str]]]


def is_arff(lines: Iterable[str]) -> bool:
    first = next((line for line in map(tidy, lines) if line and not line.startswith("%")), "")
    return bool(re.match(r"(?i)@(relation|attribute)\b", first))


def read_arff(lines: Callable[[], Iterator[str]], path: Path, label: str) -> Grid:
    tokens = _tokens(lines(), path)
    names = []
    omitted = []  # what a sparse row's gap stands for
    nominal = set()
    for line, (keyword, *rest) in tokens:
        if keyword.lower() == "@data":
            break
        if keyword.lower() == "@relation":
            continue
        kind = rest[1].lower() if keyword.lower() == "@attribute" and len(rest) > 1 else ""
        if kind == "{" and rest[-1] == "}":
            nominal.add(tidy(_unquote(rest[0])))
            omitted.append(_values(rest[2:-1])[0])
        elif kind in (*NUMERIC, *TEXT):
            omitted.append("0" if kind in NUMERIC else "")
        else:
            raise UserError(
                f"{path}, line {line}: expected @data, or @attribute with a name and one of "
                f"{', '.join((*NUMERIC, *TEXT))} or {{values}}. Quote a name that has spaces."
            )
        names.append(_unquote(rest[0]))
    if not names:
        raise UserError(f"{path} declares no @attribute. Check that it is complete.")
    # A short file of sparse rows can stand for a huge table.
    limits.require_values(len(names) * sum(line.lstrip()[:1] == "{" for line in lines()), path)
    rows = ((line, _cells(row, omitted, f"{path}, line {line}")) for line, row in tokens)
    header: Row = (0, names)
    grid = build_grid(chain([header], rows), label, str(path), is_text=True)
    grid.categorical = nominal
    return grid


def _tokens(lines: Iterable[str], path: Path) -> Tokens:
    for number, line in enumerate(lines, start=1):
        tokens = []
        for match in TOKEN.finditer(line.strip("\ufeff\x00\x1a")):
            if match[0] in ("'", '"'):
                raise UserError(f"{path}, line {number}: a quote is never closed. Close it.")
            if not match[0].startswith("%"):
                tokens.append(match[0])
        if tokens:
            yield number, tokens


def _unquote(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda sign: " " if sign[1] in "ntr" else sign[1], token[1:-1])


def _values(tokens: list[str]) -> list[str]:
    """Commas separate values. In a line without any, white space does."""
    if "," not in tokens:
        return list(map(_unquote, tokens)) or [""]
    return [" ".join(map(_unquote, words)) for words in _between_commas(tokens)]


def _between_commas(tokens: list[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token == ",":
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _cells(tokens: list[str], omitted: list[str], where: str) -> list[str]:
    if "{" in tokens[1:]:
        raise UserError(f"{where}: a row's weight in braces cannot be used. Remove the weights.")
    if tokens[0] != "{":
        cells = _values(tokens)
        if len(cells) < len(omitted):
            raise UserError(
                f"{where} has {len(cells)} values for {len(omitted)} attributes. Write ? for a "
                "missing value, and check that the file is not truncated."
            )
        return cells
    cells = omitted.copy()
    pairs = [pair for pair in _between_commas(tokens[1:-1]) if pair]
    fits = all(len(p) == 2 and p[0].isdecimal() and float(p[0]) < len(cells) for p in pairs)
    if tokens[-1] != "}" or not fits:
        raise UserError(
            f"{where}: write a sparse row as {{index value, index value}}, with indices from 0 to "
            f"{len(cells) - 1}."
        )
    for index, value in pairs:
        cells[int(index)] = _unquote(value)
    return cells
