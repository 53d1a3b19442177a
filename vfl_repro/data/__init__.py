"""Datasets: each class takes its settings, and `load()` reads, scales and shares the data."""

from vfl_repro.data.datasets.images import (
    Cifar10,
    Cifar100,
    Digits,
    FashionMnist,
    ImageFolder,
    Linnaeus5,
)
from vfl_repro.data.datasets.imdb import Imdb
from vfl_repro.data.datasets.libsvm import Libsvm, RealSim
from vfl_repro.data.datasets.multiview import Caltech7, Multiview
from vfl_repro.data.datasets.parties import Parties
from vfl_repro.data.datasets.table import Credit, Table
from vfl_repro.data.types import Client, Dataset, ImageDataset, ImageSet, Split, VerticalData

__all__ = [
    "Caltech7",
    "Cifar10",
    "Cifar100",
    "Client",
    "Credit",
    "Dataset",
    "Digits",
    "FashionMnist",
    "ImageDataset",
    "ImageFolder",
    "ImageSet",
    "Imdb",
    "Libsvm",
    "Linnaeus5",
    "Multiview",
    "Parties",
    "RealSim",
    "Split",
    "Table",
    "VerticalData",
]
