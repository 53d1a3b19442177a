"""Multi-view data in MATLAB files: a cell array of views and a vector of labels."""

import io
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from vfl_repro.data import limits
from vfl_repro.data.readers.archives import read_document, reading
from vfl_repro.errors import UserError

VIEW_NAMES = ("x", "data", "fea", "features", "views")
LABEL_NAMES = ("y", "gt", "gnd", "labels", "label", "truth", "truelabel")
FORM = "Save a cell array X with one matrix for each view, and a vector Y of class numbers."
HEADER_BYTES = 128
COMPRESSED = 15

Variables = dict[str, Any]  # a cell array is a list


def read_views(path: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Views as (samples, features), whichever way round they were saved, and the labels."""
    content = read_document(path)
    with reading(path, "a MATLAB file"):
        is_hdf5 = content[512:516] == b"\x89HDF"
        variables = _read_v73(content, path) if is_hdf5 else _read_v5(content, path)
    name = _choose(variables, VIEW_NAMES, _is_cell, "cell array of views", path)
    views = variables.pop(name)
    labels = variables[_choose(variables, LABEL_NAMES, _is_vector, "vector of labels", path)]
    labels = np.ravel(labels[0] if isinstance(labels, list) else labels).astype(np.float64)
    limits.require_values(sum(int(np.prod(view.shape)) for view in views), path)
    # A square view lies the way the others do.
    flipped = any(view.shape[0] != len(labels) for view in views)
    upright = []
    for number, view in enumerate(views, start=1):
        if len(labels) not in view.shape:
            raise UserError(
                f"View {number} of {path} is {view.shape[0]:,}×{view.shape[1]:,}, but there are "
                f"{len(labels):,} labels. Each view needs one row or column for each label."
            )
        view = view.toarray() if sparse.issparse(view) else view
        turn = view.shape[1] == len(labels) and (flipped or view.shape[0] != len(labels))
        view = np.ascontiguousarray(view.T if turn else view, dtype=np.float64)
        if len(bad := np.argwhere(np.abs(view) > np.finfo(np.float32).max)):
            raise UserError(
                f"View {number} of {path} has an infinite or huge value at sample {bad[0, 0] + 1}, "
                f"feature {bad[0, 1] + 1}. Replace it with a number, or NaN if it is missing."
            )
        upright.append(view)
    return upright, labels


def _is_matrix(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or sparse.issparse(value)
    return is_array and value.ndim == 2 and value.dtype.kind in "biuf" and 0 not in value.shape


def _is_cell(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_matrix, value))


def _is_vector(value: Any) -> bool:
    if _is_cell(value):  # some files repeat the labels for each view
        return _is_vector(value[0]) and all(np.array_equal(value[0], copy) for copy in value)
    return _is_matrix(value) and not sparse.issparse(value) and min(value.shape) == 1 < value.size


def _choose(
    variables: Variables, usual: tuple[str, ...], fits: Callable[[Any], bool], what: str, path: Path
) -> str:
    """The only variable that fits, or of several the one with the most usual name."""
    names = [name for name, value in variables.items() if fits(value)]
    for wanted in usual:
        if named := [name for name in names if name.lower() == wanted]:
            names = named
            break
    if len(names) != 1:
        found = f"more than one {what} ({', '.join(names)})" if names else f"no numeric {what}"
        raise UserError(f"{path} has {found}. {FORM}")
    return names[0]


def _read_v5(content: bytes, path: Path) -> Variables:
    from scipy.io import loadmat

    _require_inflated_size(content, path)
    return {
        name: list(value.ravel(order="F")) if value.dtype == object else value
        for name, value in loadmat(io.BytesIO(content)).items()
        if not name.startswith("__") and hasattr(value, "dtype")
    }


def _require_inflated_size(content: bytes, path: Path) -> None:
    """Each compressed variable starts with its own length, which SciPy allocates on trust."""
    order = "<" if content[HEADER_BYTES - 2 : HEADER_BYTES] == b"IM" else ">"
    position = HEADER_BYTES
    total = 0
    while position + 8 <= len(content):
        kind, length = struct.unpack_from(f"{order}II", content, position)
        position += 8
        if kind == COMPRESSED:
            tag = zlib.decompressobj().decompress(content[position : position + length], 8)
            total += struct.unpack(f"{order}II", tag)[1]
            limits.require_bytes(total, path)
        position += length


def _read_v73(content: bytes, path: Path) -> Variables:
    import h5py

    total = 0

    def array(node: Any) -> np.ndarray:
        nonlocal total
        if node.external or node.is_virtual:
            raise UserError(f"{path} keeps its data in other files, which are not read. {FORM}")
        total += node.nbytes
        limits.require_bytes(total, path)
        return np.asarray(node[()])

    def children(group: Any) -> Variables:
        links = {name: group.get(name, getlink=True) for name in group}
        return {
            name: group[name] for name, link in links.items() if isinstance(link, h5py.HardLink)
        }

    def matrix(node: Any) -> Any:
        if isinstance(node, h5py.Dataset):
            is_text = node.attrs.get("MATLAB_class") == b"char"
            return None if is_text else array(node).T  # HDF5 holds MATLAB's matrices transposed
        if "MATLAB_sparse" not in node.attrs:
            return None
        data, rows, starts = (array(children(node)[name]) for name in ("data", "ir", "jc"))
        shape = int(node.attrs["MATLAB_sparse"]), len(starts) - 1
        result = sparse.csc_matrix((data, rows, starts), shape)
        result.check_format(full_check=True)
        return result

    def variable(node: Any) -> Any:
        is_cell = isinstance(node, h5py.Dataset) and h5py.check_ref_dtype(node.dtype)
        if is_cell:
            return [matrix(node.file[reference]) for reference in array(node).ravel()]
        return matrix(node)

    with h5py.File(io.BytesIO(content), "r") as file:
        return {name: variable(node) for name, node in children(file).items()}
