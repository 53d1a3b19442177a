"""The two optimisers, which change their tensors in place."""

from collections.abc import Callable

import torch
from torch import Tensor


def adam(objective: Callable[[int], Tensor], sizes: dict[Tensor, float], steps: int) -> None:
    """Each tensor has its step size, which fades over the second half."""
    optimizer = torch.optim.Adam([{"params": [one]} for one in sizes], betas=(0.8, 0.99), eps=1e-12)
    for step in range(steps):
        slopes = torch.autograd.grad(objective(step), list(sizes), materialize_grads=True)
        for (one, size), slope, group in zip(
            sizes.items(), slopes, optimizer.param_groups, strict=True
        ):
            one.grad, group["lr"] = slope.nan_to_num(0, 0, 0), size * min(1, 2.1 - 2 * step / steps)
        optimizer.step()


def lbfgs(misfit: Callable[[], Tensor], free: Tensor, steps: int) -> None:
    """Lowers the logarithm, since torch's fixed thresholds would stop a misfit that nears 0."""
    optimizer = torch.optim.LBFGS(
        [free], 1, steps, None, 0, 1e-7, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        value = (misfit() + 1e-14).log()
        (slope,) = torch.autograd.grad(value, free, materialize_grads=True)
        free.grad = slope.nan_to_num(0, 0, 0).contiguous()
        return value.detach().nan_to_num(100, 100)

    optimizer.step(objective)
