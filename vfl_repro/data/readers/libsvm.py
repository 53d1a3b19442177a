"""The LIBSVM format: a label and `index:value` pairs on each line."""

import io
import re
import unicodedata
from itertools import islice
from pathlib import Path

import numpy as np
from scipy import sparse

from vfl_repro.data import limits
from vfl_repro.data.readers.archives import read_document
from vfl_repro.data.readers.text import find_encoding, text_lines
from vfl_repro.errors import UserError

FORM = (
    "Each line needs one numeric label and then index:value pairs with rising indices and "
    "decimal points, like '1 3:0.5 17:2'. Start any other line with #."
)


def read_libsvm(path: Path, width: int | None = None) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Features and labels. Indices count from 1, unless index 0 occurs and no `width` is given."""
    from sklearn.datasets import load_svmlight_file

    content = _plain_lines(read_document(path), path)
    stream = io.BytesIO(content)
    try:
        features, labels = load_svmlight_file(
            stream, dtype=np.float32, zero_based="auto" if width is None else False
        )
    except (ValueError, OverflowError) as error:
        # The parser reads line by line, so the stream stands just past the line it refused.
        number = content.count(b"\n", 0, stream.tell() - 1) + 1
        line = next(islice(io.BytesIO(content), number - 1, None)).decode().strip()
        raise UserError(
            f"{path}, line {number}: cannot read {line[:60]!r} ({str(error)[:100]}). {FORM}"
        ) from None
    if not features.nnz:
        raise UserError(f"{path} holds no features. {FORM}")

    def refuse_any(rows: np.ndarray, problem: str) -> None:
        if len(rows):
            raise UserError(f"{path}, line {_line_of(content, rows.min())}: {problem}")

    infinite = _rows_of(features, ~np.isfinite(features.data))
    refuse_any(
        np.concatenate([infinite, np.flatnonzero(~np.isfinite(labels))]),
        "a value is infinite, NaN or past 3e38. Replace it with a number, or leave it out.",
    )
    limit = width or limits.MAX_SPARSE_FEATURES
    refuse_any(
        _rows_of(features, features.indices >= limit),
        f"an index is past the limit of {limit:,} features. Check that this is the right file.",
    )
    shape = (len(labels), width or features.shape[1])
    return sparse.csr_matrix((features.data, features.indices, features.indptr), shape), labels


def _plain_lines(content: bytes, path: Path) -> bytes:
    """UTF-8 with Unix line ends, and ordinary signs and spaces for the typographic ones."""
    if not content.isascii() or b"\0" in content:
        lines = text_lines(content, find_encoding(content, path), path)
        text = unicodedata.normalize("NFKC", "".join(lines))
        content = text.translate({0x2212: "-", 0xFEFF: None, 0: " "}).encode()
    if b"\r" in content:
        content = re.sub(rb"\r\n?", b"\n", content)
    if b": " in content or b" :" in content:
        # "3: 0.5" is one pair, but "3: 4:0.5" lacks a value and must still be refused.
        content = re.sub(rb"(?<=\d) *: *(?=[^\s:]+(?!\S))", b":", content)
    return content


def _rows_of(features: sparse.csr_matrix, chosen: np.ndarray) -> np.ndarray:
    """The row of each stored value that is `chosen`."""
    return np.searchsorted(features.indptr, np.flatnonzero(chosen), side="right") - 1


def _line_of(content: bytes, row: int) -> int:
    lines = enumerate(io.BytesIO(content), start=1)
    with_data = (number for number, line in lines if line.split(b"#")[0].strip())
    return next(islice(with_data, row, None))
