"""Certified training: the loss of a bound on the worst case (Gowal et al. 2018)."""

from torch import Generator, Tensor, nn

from vfl_repro.errors import UserError, require_number
from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.tracing import NoBoundError, trace
from vfl_repro.evasion.defenses.training.base import BoxTraining


class CertifiedTraining(BoxTraining):
    """While the box grows, the share of CROWN in the bound falls from 1 to `crown`."""

    def __init__(
        self,
        crown: float = 1.0,
        reach: str | None = None,
        beta: float | None = None,
        corrupt: int | None = None,
        clean: float = 0.5,
        ramp: float = 0.4,
        length: float = 1.0,
        batch_size: int = 256,
        learning_rate: float = 0.005,
    ) -> None:
        super().__init__(reach, beta, clean, ramp, corrupt, length, batch_size, learning_rate)
        self.crown = require_number("defense.crown", crown, 0, 1)

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        rng: Generator,
    ) -> Tensor:
        try:
            chain = trace(net, (low.shape[1],), low)
        except NoBoundError as error:
            raise UserError(
                f"defense=certified_training needs a bound, and there is none for {error}. Use "
                "defense=adversarial_training or bounded_vote."
            ) from error
        weights = bounds.leads(labels, chain.layers[-1].size, low)
        leads = bounds.for_training(chain, low, high, weights, 1 - grown * (1 - self.crown))
        return nn.functional.cross_entropy(-leads, labels)
