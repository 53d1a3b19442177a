"""What counted queries have taught about how each column moves each class's score."""

import torch
from torch import Tensor

# How far one sample's slopes stray from the shared ones, as a ratio of variances.
SAMPLE_SPREAD = 1.0
MAX_OBSERVATIONS = 256  # a batch's update solves a system of this size


class SlopePrior:
    """A Kalman filter, with diagonal covariance, over the top model's mean Jacobian.

    It covers all clients' columns, so what one arm teaches serves every arm that shares a client.
    Variances are in units of the prior's, which spares knowing the model's scale.
    """

    def __init__(self, classes: int, width: int, device: torch.device) -> None:
        self.slopes = torch.zeros(classes, width, device=device)
        self.variance = torch.ones(width, device=device)

    def update(self, columns: Tensor, moves: Tensor, changes: Tensor) -> None:
        """Learn from (rows, columns) moves and the (rows, classes) changes in score they caused."""
        lengths = moves.norm(dim=1, keepdim=True)
        usable = (lengths.squeeze(1) > 0).nonzero().squeeze(1)[:MAX_OBSERVATIONS]
        moves, changes = moves[usable] / lengths[usable], changes[usable] / lengths[usable]
        weighted = moves * self.variance[columns]
        innovation = weighted @ moves.T
        innovation.diagonal().add_(SAMPLE_SPREAD)
        gain = torch.cholesky_solve(weighted, torch.linalg.cholesky(innovation))
        self.slopes[:, columns] += (changes - moves @ self.slopes[:, columns].T).T @ gain
        self.variance[columns] -= (gain * weighted).sum(0)
