"""Datasets: each class takes its settings, and `load()` reads, scales and shares the data.

Names load on first use, so that importing `vfl_repro.data.types` brings no reader with it.
"""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.data.datasets.imdb import Imdb as Imdb
    from vfl_repro.data.tables.schema import Schema as Schema

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "datasets.credit": ["Credit"],
        "datasets.images": [
            "Cifar10",
            "Cifar100",
            "Digits",
            "FashionMnist",
            "ImageFolder",
            "Linnaeus5",
        ],
        "datasets.imdb": ["Imdb"],
        "datasets.libsvm": ["Libsvm", "RealSim"],
        "datasets.multiview": ["Caltech7", "Multiview"],
        "datasets.parties": ["Parties"],
        "datasets.recorded": ["Recorded"],
        "datasets.table": ["Table"],
        "tables.schema": ["Schema"],
        "types": ["Client", "Dataset", "ImageDataset", "ImageSet", "Split", "VerticalData"],
    },
)
