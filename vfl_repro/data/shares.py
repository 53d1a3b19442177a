"""Making the clients' shares: cutting features or images, and scaling by the training rows."""

from itertools import pairwise
from typing import Literal

import numpy as np
from scipy import sparse

from vfl_repro.data.types import Client
from vfl_repro.errors import UserError

Layout = Literal["columns", "rows", "pixels"]
LARGEST_SCORE = 1e6  # an outlier among the test rows must not overflow a model


def even_shares(count: int, clients: int, what: str = "features", hint: str = "") -> list[slice]:
    """Consecutive runs whose lengths differ by at most one, the longer ones first."""
    if clients > count:
        raise UserError(
            f"dataset.clients={clients} is more than the {count:,} {what} there are to share. "
            f"Use at most {count:,} clients{hint}."
        )
    size, longer = divmod(count, clients)
    edges = [client * size + min(client, longer) for client in range(clients + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def run_client(what: str, run: slice) -> Client:
    """A client named after the run it holds, counted from 1: "columns 5-8"."""
    single = run.stop - run.start == 1
    name = f"{what[:-1]} {run.stop}" if single else f"{what} {run.start + 1}-{run.stop}"
    return Client(name, (name,))


def image_shares(height: int, width: int, layout: Layout, clients: int) -> list[slice]:
    """Each client's run of columns, rows or pixels."""
    count = {"columns": width, "rows": height, "pixels": height * width}[layout]
    hint = "" if layout == "pixels" else ", or dataset.layout=pixels"
    return even_shares(count, clients, layout, hint)


def cut_images(images: np.ndarray, layout: Layout, run: slice) -> np.ndarray:
    """One client's share of uint8 images (samples, channels, height, width), in [-1, 1]."""
    if layout == "pixels":
        share = images.reshape(*images.shape[:2], -1)[:, :, run].reshape(len(images), -1)
    else:
        share = images[:, :, run] if layout == "rows" else images[:, :, :, run]
    scaled = share.astype(np.float32, order="C")
    scaled /= 127.5
    scaled -= 1
    return scaled


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and spread, without its NaNs."""
    known = values.astype(np.float64)
    counts = np.maximum((~np.isnan(known)).sum(axis=0), 1)
    mean = np.nansum(known, axis=0) / counts
    spread = np.sqrt(np.nansum((known - mean) ** 2, axis=0) / counts)
    spread[spread <= 1e-12 * np.abs(mean)] = 1  # a constant column, up to rounding
    return mean, spread


def standardise(values: np.ndarray, train: np.ndarray, scale: bool = True) -> np.ndarray:
    """Give each column of (samples, features) mean 0 and variance 1. NaN becomes the mean.

    Without `scale`, only the NaNs change.
    """
    mean, spread = moments(values[train])
    if not scale:
        return np.where(np.isnan(values), mean, values).astype(np.float32)
    scores = np.nan_to_num((values - mean) / spread, copy=False)
    scores[:, np.isnan(values[train]).all(axis=0)] = 0
    return scores.clip(-LARGEST_SCORE, LARGEST_SCORE, out=scores).astype(np.float32)


def scale_sparse(values: sparse.csr_matrix, train: np.ndarray) -> sparse.csr_matrix:
    """Divide each column by its largest magnitude, which keeps the zeros."""
    known = values[train]
    largest = np.zeros(values.shape[1], dtype=np.float64)
    np.maximum.at(largest, known.indices, np.abs(known.data))
    largest[largest == 0] = 1
    scores = (values.data / largest[values.indices]).clip(-LARGEST_SCORE, LARGEST_SCORE)
    content = (scores.astype(np.float32), values.indices, values.indptr)
    return sparse.csr_matrix(content, shape=values.shape)
