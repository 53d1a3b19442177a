"""Defences at prediction time: the server replaces a client's embedding that looks wrong."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from vfl_repro.backdoor.settings import OutlierFilterSettings, VflipSettings
from vfl_repro.errors import UserError
from vfl_repro.federation.defense import Stage, TrainingDefense
from vfl_repro.models.filtered import Purified, WithoutOutliers
from vfl_repro.support.runtime import seeded, threads


class Filter(TrainingDefense):
    """The base of a defence that leaves the training alone. `calibrated` returns a `Filtered`."""

    suits = ("backdoor",)
    protects = "backdoor"
    stage = Stage.FILTER


class OutlierFilter(OutlierFilterSettings, Filter):
    """Replaces an embedding that is far from its client's mean, by Mahalanobis, with that mean.

    Args:
        quantile: The share of the training rows' embeddings that pass.
    """

    def calibrated(self, top: nn.Module, sent: Callable[[], Sequence[Tensor]]) -> nn.Module:
        return WithoutOutliers(top, sent(), self.quantile)


class Vflip(VflipSettings, Filter):
    """Replaces an embedding that most other clients fail to predict (Cho et al. 2024).

    A masked autoencoder predicts each client from each other one, and fills in those flagged.

    Args:
        deviations: A prediction fails if its error is this many standard deviations above the mean.
        steps: The batches that the autoencoder trains on.
        seed: Of its initial weights, its batches and its masks.
    """

    def check_clients(self, clients: int) -> None:
        if clients < 3:
            raise UserError(
                f"defense=vflip needs 3 clients or more, so that most others can flag one, and "
                f"there are {clients}. Use defense=outlier_filter."
            )

    def calibrated(self, top: nn.Module, sent: Callable[[], Sequence[Tensor]]) -> nn.Module:
        parts = sent()
        self.check_clients(len(parts))
        with seeded(self.seed), threads(1):
            return Purified(top, parts, self.deviations, self.steps)
