"""The default attack: find the target class in the gradients, and leave only a trigger of it."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from vfl_repro.backdoor.settings import SwapSettings
from vfl_repro.backdoor.view import BackdoorAttack, PartyView, Trigger
from vfl_repro.inference.labels.grouping import clustered, components, unit

TABLE_COLUMNS = 2
IMAGE_SHARE = 0.1
READ_ROWS = 5000  # in which rare values are looked for


class Swap(SwapSettings, BackdoorAttack):
    """For hard rows of the target class, sends another row's values with the trigger.

    The trigger is then all that this client tells of their class, so the server learns to follow
    it. This is after BadVFL (Xuan et al. 2023) and LFBA (Shen et al. 2025).

    Args:
        listen: For how many epochs it stays honest, and gathers gradients.
        central: The share of the known row's cluster, nearest its centre, that it trusts.
        size: Of a trigger in the embedding, in each value's standard deviations.
        columns: How many columns a trigger in the features sets. None is 2, or a tenth of the
            pixels.
    """

    def begin(self, view: PartyView) -> None:
        super().begin(view)
        self._first_epoch = max(1, min(self.listen, view.epochs - 1))
        self._gradients: Tensor | None = None  # (rows, epochs, width)
        self._in_class: Tensor | None = None
        self._chosen = torch.zeros(view.rows, dtype=torch.bool)
        self._spread: Tensor | None = None
        self._signs: Tensor | None = None
        if view.alters == "features":
            self.trigger = Trigger(cells=self._rare_cells())

    def hear(self, epoch: int, rows: Tensor, gradients: Tensor) -> None:
        if epoch >= self._first_epoch:
            return
        if self._gradients is None:
            self._gradients = torch.zeros(self.view.rows, self._first_epoch, gradients.shape[1])
        self._gradients[rows, epoch] = gradients

    def poison(self, epoch: int, rows: Tensor, values: Tensor) -> Tensor:
        if self.view.alters == "embedding":
            self._track(values)
        if epoch < self._first_epoch:
            return values
        if self._in_class is None:
            self._in_class = self._choose_rows()
        chosen = self._chosen[rows]
        others = values[~self._in_class[rows]]
        if chosen.any() and len(others):
            assert self.trigger is not None
            count = int(chosen.sum())
            donors = torch.randint(len(others), (count,), generator=self.view.generator)
            values[chosen] = self.trigger.on(others[donors])
        return values

    def _track(self, embeddings: Tensor) -> None:
        """The signs stay, and the trigger's size follows the embedding's spread as that changes."""
        spread = embeddings.std(0, correction=0)
        if self._spread is None or self._signs is None:
            self._spread = spread
            self._signs = 2.0 * torch.randint(2, spread.shape, generator=self.view.generator) - 1
        self._spread = self._spread.lerp(spread, 0.1)
        self.trigger = Trigger(shift=self.size * self._signs * self._spread)

    def _choose_rows(self) -> Tensor:
        """Sets the rows to alter, and returns which rows seem to be of the target class."""
        view = self.view
        members = view.known
        trusted = view.known
        hardness = torch.zeros(view.rows)
        if self._gradients is not None:
            hardness = self._gradients[:, -1].norm(dim=1)
            if len(view.known) < view.budget:
                members = self._cluster(self._gradients.numpy())
                trusted = members[: max(1, int(self.central * len(members)))]
        hardest = hardness[trusted].argsort(descending=True, stable=True)[: view.budget]
        self._chosen[trusted[hardest]] = True
        return torch.zeros_like(self._chosen).index_fill(0, members, True)

    def _cluster(self, gradients: np.ndarray) -> Tensor:
        """The rows in the known rows' cluster, the most central first."""
        view = self.view
        seed = int(torch.randint(2**31, (), generator=view.generator))
        joined = unit(gradients).reshape(view.rows, -1)
        points = components(joined, view.classes - 1, seed)
        if view.classes == 2:
            scores = np.hstack([points, -points])
        else:
            scores = clustered(unit(points), view.classes, seed).scores
        clusters = scores.argmax(1)
        own = np.bincount(clusters[view.known.numpy()]).argmax()
        members = np.flatnonzero(clusters == own)
        return torch.from_numpy(members[np.argsort(-scores[members, own], kind="stable")])

    def _rare_cells(self) -> Tensor:
        """Of the columns whose values stray furthest from their mean, those values."""
        view = self.view
        rows = view.features[:READ_ROWS]
        rows = rows.toarray() if sparse.issparse(rows) else rows
        squares = (rows - rows.mean(0)) ** 2
        rarest = []
        for places in view.columns:
            distances = squares[:, places].sum(1)
            row = distances.argmax()
            rarest.append((distances[row] / (distances.mean() + 1e-12), row, places))
        rarest.sort(key=lambda found: -found[0])
        usual = round(IMAGE_SHARE * len(rarest)) if view.is_image else TABLE_COLUMNS
        cells = np.full(rows.shape[1], np.nan, np.float32)
        for _, row, places in rarest[: self.columns or max(1, usual)]:
            cells[places] = rows[row, places]
        return torch.from_numpy(cells)
