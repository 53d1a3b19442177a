"""Sharing features, or the pixels of images, among clients."""

from itertools import pairwise

import numpy as np

from vfl_repro.data.types import Client
from vfl_repro.errors import UserError

LAYOUTS = ("columns", "rows", "pixels")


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


def image_shares(height: int, width: int, layout: str, clients: int) -> list[slice]:
    count = {"columns": width, "rows": height, "pixels": height * width}[layout]
    hint = "" if layout == "pixels" else ", or dataset.layout=pixels"
    return even_shares(count, clients, layout, hint)


def cut_images(images: np.ndarray, layout: str, run: slice) -> np.ndarray:
    """One client's share of uint8 images (samples, channels, height, width), in [-1, 1]."""
    if layout == "pixels":
        share = images.reshape(*images.shape[:2], -1)[:, :, run].reshape(len(images), -1)
    else:
        share = images[:, :, run] if layout == "rows" else images[:, :, :, run]
    scaled = share.astype(np.float32, order="C")
    scaled /= 127.5
    scaled -= 1
    return scaled
