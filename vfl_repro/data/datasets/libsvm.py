"""Sparse datasets: the user's own LIBSVM file, and Real-sim (Andrew McCallum)."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from scipy import sparse

from vfl_repro.data.datasets.base import OwnTask, PublishedTask, Task
from vfl_repro.data.downloads import Remote
from vfl_repro.data.names import number_classes
from vfl_repro.data.readers.libsvm import read_libsvm
from vfl_repro.data.shares import even_shares, run_client, scale_sparse
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import VerticalData
from vfl_repro.records.notes import PARTIAL_DATA, Note
from vfl_repro.support.cache import cached_arrays, digest
from vfl_repro.support.settings import Count

REAL_SIM_ROWS = 72_309
REAL_SIM_WIDTH = 20_958


@dataclass(kw_only=True)
class _SparseTask(Task):
    clients: Count = 4

    name: ClassVar[str]

    def share(
        self,
        features: sparse.csr_matrix,
        values: np.ndarray,
        path: Path,
        *,
        scale: bool,
        notes: tuple[str, ...] = (),
    ) -> VerticalData:
        """Split, scale and share the features. `values` are the labels as the file has them."""
        labels, class_names = number_classes(values, str(path))
        runs = even_shares(features.shape[1], self.clients)
        kept, sampled = self.subsample(labels)
        features = features[kept]
        labels = labels[kept]
        features.eliminate_zeros()
        checksum = digest(features, labels)
        groups = self.find_groups(features)
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)
        notes += sampled + groups.notes
        if scale:
            features = scale_sparse(features, rows.train)
        train, validation, test = gather([features[:, run] for run in runs], labels, rows)
        return VerticalData(
            name=self.name,
            train=train,
            validation=validation,
            test=test,
            clients=tuple(run_client("features", run) for run in runs),
            class_names=class_names,
            checksum=checksum,
            notes=notes,
            largest_group=groups.largest,
        )


@dataclass(kw_only=True)
class Libsvm(_SparseTask, OwnTask):
    """The user's own sparse data in the LIBSVM format.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The file.
        clients: How many clients hold a run of consecutive features each.
        scale: False keeps the numbers as they are in the file.
    """

    scale: bool = True

    name = "libsvm"

    def load(self) -> VerticalData:
        path = self.locate()
        features, values = read_libsvm(path)
        return self.share(features, values, path, scale=self.scale)


def _verify_real_sim(path: Path) -> None:
    """No checksum is published, so the shape stands in. A file that passed is not parsed again."""

    def count_rows() -> dict[str, np.ndarray]:
        _, labels = read_libsvm(path, REAL_SIM_WIDTH)
        return {"rows": np.array([len(labels)])}

    rows = cached_arrays("shapes", digest(path.read_bytes()), count_rows)["rows"].item()
    if rows != REAL_SIM_ROWS:
        raise ValueError(f"the file has {rows:,} rows and should have {REAL_SIM_ROWS:,}")


@dataclass(kw_only=True)
class RealSim(_SparseTask, PublishedTask):
    """Real-sim: 72,309 articles as sparse features (Andrew McCallum).

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The LIBSVM file. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: How many clients hold a run of consecutive features each.
    """

    clients: Count = 10

    name = "real_sim"
    folders = ("real_sim", "realsim")
    files = ("real-sim.bz2", "real-sim", "real-sim_3k.bz2")
    remotes = (
        Remote(
            "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/real-sim.bz2",
            verify=_verify_real_sim,
        ),
    )

    def load(self) -> VerticalData:
        path = self.locate()
        features, values = read_libsvm(path, REAL_SIM_WIDTH)
        note = Note(
            f"Not the complete Real-sim: a sample of {len(values):,} of its "
            f"{REAL_SIM_ROWS:,} rows.",
            PARTIAL_DATA,
        )
        notes = () if len(values) == REAL_SIM_ROWS else (note,)
        # Its rows are published with length 1.
        return self.share(features, values, path, scale=False, notes=notes)
