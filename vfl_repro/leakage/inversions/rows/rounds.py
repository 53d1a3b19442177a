"""The rounds that the server has kept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.rows.replay import Replay
from vfl_repro.leakage.server import Observation

LEAST_EIGENVALUE = 1e-6
CENSORED_TRUST = 0.15


@dataclass(frozen=True)
class Rounds:
    """A row per round. `weights` is None if the model stood still, and `labels` are one-hot.

    Unless it `is_ordered`, no batches overlap in known ways, and `indices` only count places.
    `trust` weighs the gradients' entries, where a defence has spoilt some and not others.
    """

    indices: Tensor
    gradients: Tensor
    weights: Tensor | None
    labels: Tensor | None
    is_ordered: bool
    is_distorted: bool = False
    trust: Tensor | None = None

    def weights_of(self, rounds: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[rounds]

    def by_sample(self) -> "Rounds | None":
        """A round for each sample alone, for a model in which samples do not interact.

        A batch's gradient is then the mean of its samples', so about N rounds determine them all.
        """
        if not self.is_ordered or self.weights is not None:
            return None
        count, size = int(self.indices.max()) + 1, self.indices.shape[1]
        held = self.gradients.new_zeros(len(self.indices), count, dtype=torch.float64)
        together = held.scatter_(1, self.indices, 1.0).T @ held
        if torch.linalg.eigvalsh(together)[0] < LEAST_EIGENVALUE:
            return None
        gradients = (size * torch.linalg.solve(together, held.T)).float() @ self.gradients
        labels = None
        if self.labels is not None:
            labels = self.labels.new_zeros(count, 1, self.labels.shape[2])
            labels[self.indices, 0] = self.labels
        alone = torch.arange(count, device=held.device)[:, None]
        return Rounds(alone, gradients, None, labels, True)


def keep(kept: State, observation: Observation, replay: Replay) -> None:
    number, weights = observation.round, replay.flat(replay.trained)
    kept[f"gradients/{number}"] = replay.flat(observation.gradients)
    if not number or not weights.equal(kept["weights/0"]):
        kept[f"weights/{number}"] = weights
    if observation.indices is not None:
        kept[f"indices/{number}"] = observation.indices
    if (distortion := observation.distortion) is not None:
        kept["distorted"] = torch.tensor(True)
        if distortion.censors:
            sent = observation.gradients.items()
            exact = {name: distortion.weights(one.reshape(1, -1)) for name, one in sent}
            kept[f"trust/{number}"] = replay.flat(exact).clamp(min=CENSORED_TRUST)
    if observation.labels is not None:
        kept[f"labels/{number}"] = torch.eye(replay.setting.classes).to(weights)[observation.labels]


def gathered(kept: State, replay: Replay, is_ordered: bool) -> Rounds:
    numbers = range(sum(name.startswith("gradients/") for name in kept))

    def stacked(kind: str) -> Tensor:
        return torch.stack([kept.get(f"{kind}/{n}", kept[f"{kind}/0"]) for n in numbers])

    # The model takes one more step after the last round that it sends.
    now = replay.flat(replay.trained)
    still = all(kept[name].equal(now) for name in kept if name.startswith("weights/"))
    places = torch.arange(len(numbers) * replay.setting.batch_size, device=now.device)
    return Rounds(
        stacked("indices") if is_ordered else places.view(len(numbers), -1),
        stacked("gradients"),
        None if still else stacked("weights"),
        stacked("labels") if "labels/0" in kept else None,
        is_ordered,
        "distorted" in kept,
        stacked("trust") if "trust/0" in kept else None,
    )
