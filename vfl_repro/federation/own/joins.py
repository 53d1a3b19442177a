"""A server that adds or averages the embeddings before its top, if it has one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.own.copies import require_callable, unwrapped
from vfl_repro.federation.settings import Join
from vfl_repro.support.settings import checked


class JoinedModule(nn.Module):
    """Marks a top as one that takes the embeddings' `join`. `OwnTop` does the joining."""

    def __init__(self, net: nn.Module, join: str) -> None:
        super().__init__()
        self.net = net
        self.join = join


class JoinedFunction:
    """The same for a top that is not a module."""

    def __init__(self, net: Any, join: str) -> None:
        self.net = net
        self.join = join
        self.__self__ = getattr(net, "__self__", None)  # a scikit-learn model, with its classes

    def __call__(self, *parts: Any) -> Any:
        return self.net(combine(parts, self.join))


def with_join(top: Any, join: str = "concat") -> Any:
    """A user's top, marked with what it takes.

    Args:
        top: A module, a function or a scikit-learn model. With None, the join is the logits.
        join: "concat" puts the embeddings side by side, "sum" adds them and "mean" averages them.
    """
    if checked("join", join, Join) == "concat":
        if top is None:
            raise UserError(
                "The model has no top. If its server only adds or averages the clients' outputs, "
                'say so with join="sum" or join="mean", or in a command with model.join.'
            )
        return top
    top = nn.Identity() if top is None else unwrapped(top)
    if isinstance(top, nn.Module):
        return JoinedModule(top, join)
    function = top if callable(top) else getattr(top, "predict_proba", top)
    require_callable(function, "The top model")
    return JoinedFunction(function, join)


def combine(parts: Sequence[Tensor], join: str) -> Tensor:
    """The sum or the mean of the clients' embeddings."""
    total = sum(parts[1:], parts[0])
    return total if join == "sum" else total / len(parts)


def require_one_shape(shapes: Sequence[tuple[int, ...]], join: str) -> None:
    if len(set(shapes)) > 1:
        raise UserError(
            f"join={join} needs embeddings of one shape, but the clients' have the shapes "
            f"{', '.join(map(str, shapes))}. Give them one, or use join=concat."
        )
