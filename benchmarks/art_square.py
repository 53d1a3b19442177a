"""The Adversarial Robustness Toolbox's Square attack, sending its queries through our oracle."""

import math

import numpy as np
import torch

from vfl_repro.evasion import Attack, Oracle

# ART passes subsets of samples without saying which, so sample i's box is centred on i × SPACING.
SPACING = 4.0


class ArtSquare(Attack):
    """When ART asks again about the point that it holds, it is answered for free."""

    def __init__(self, share: float, budget: int) -> None:
        self.share = share
        self.budget = budget

    def run(self, oracle: Oracle, generator: torch.Generator) -> torch.Tensor:
        from art.attacks.evasion import SquareAttack
        from art.estimators.classification import BlackBoxClassifierNeuralNetwork

        count, width = oracle.embeddings.shape
        height = max(side for side in range(1, math.isqrt(width) + 1) if width % side == 0)
        # ART's squares never cover the last row or column, so those are padding.
        shape = (1, height + 1, width // height + 1)
        held = np.full((count, width), np.nan, np.float32)
        held_loss = np.full(count, np.inf)

        def sample_numbers(images: np.ndarray) -> np.ndarray:
            return np.rint(images[:, 0, 0, 0] / SPACING).astype(np.int64)

        def finished(images: np.ndarray) -> np.ndarray:
            active = np.isin(sample_numbers(images), oracle.active().cpu().numpy())
            return np.stack([active, ~active], axis=1).astype(np.float32)

        def loss(images: np.ndarray, _: np.ndarray) -> np.ndarray:
            samples = sample_numbers(images)
            unpadded = images[..., :-1, :-1].reshape(-1, width)
            points = (unpadded - SPACING * samples[:, None]).astype(np.float32)
            losses = held_loss[samples]
            new = (points != held[samples]).any(1) & (finished(images)[:, 0] == 1)
            if new.any():
                rows = torch.from_numpy(points[new]).unsqueeze(1).to(oracle.device)
                reply = oracle.query(torch.from_numpy(samples[new]).to(oracle.device), rows)
                losses[new] = reply.loss[:, 0].cpu().numpy()
            better = losses < held_loss[samples]
            held[samples[better]] = points[better]
            held_loss[samples[better]] = losses[better]
            return losses

        model = BlackBoxClassifierNeuralNetwork(
            finished, shape, 2, channels_first=True, clip_values=(-1.0, SPACING * count)
        )
        centres = np.broadcast_to(SPACING * np.arange(count).reshape(-1, 1, 1, 1), (count, *shape))
        np.random.seed(int(torch.randint(2**31, (), generator=generator)))  # noqa: NPY002
        attack = SquareAttack(
            model,
            loss=loss,
            max_iter=2 * self.budget,  # steps that change nothing cost no query
            eps=1.0,
            p_init=self.share,
            batch_size=count,
            verbose=False,
        )
        attack.generate(centres.astype(np.float32), np.tile([1.0, 0.0], (count, 1)))
        return torch.from_numpy(np.nan_to_num(held)).to(oracle.device)
