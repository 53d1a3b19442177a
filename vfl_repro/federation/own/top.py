"""A user's top: how to call it, and what it must do for an attack's success to mean something."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.decision import HIGHEST, Decision
from vfl_repro.federation.own.copies import copies, is_recurrent, require_callable
from vfl_repro.federation.own.findings import (
    Findings,
    check_batches,
    first_that_works,
    repeats_itself,
    takes_one_row,
    users_code,
)
from vfl_repro.federation.own.joins import (
    JoinedFunction,
    JoinedModule,
    combine,
    require_one_shape,
)
from vfl_repro.federation.own.labels import CLEAR_GAIN, predictions
from vfl_repro.federation.own.outputs import (
    Key,
    is_saturated,
    log_probabilities,
    meaning,
    pick,
    spoken,
    tensors_in,
    unsaturated,
    without_last_layer,
)
from vfl_repro.support.runtime import without_cudnn

WHAT = "The top model"
SCORE_NAMES = ("logits", "probabilities", "probs")
NUDGE = 1e-3  # of a column's deviation: far above rounding, and far below a tree's splits
FLAT_SHARE = 0.1


class OwnTop(nn.Module):
    """Takes the joined embeddings in float32, and returns (samples, outputs).

    `form` is how `net` takes them: "joined", "channels" (joined, in the bottoms' own shape), a
    "list", "arguments", or their "sum" or "mean". The settings are plain values, so that results
    can be keyed by them.
    """

    def __init__(
        self, net: Any, shapes: Sequence[tuple[int, ...]], form: str, dtype: str, numpy: bool
    ) -> None:
        super().__init__()
        self.net = net
        self.shapes = shapes
        self.form = form
        self.dtype = dtype
        self.numpy = numpy
        self.key: Key = None
        self.recurrent = is_recurrent(net)
        self.pads = False
        self.unsaturates = False

    def call(self, joined: Tensor) -> Any:
        # Always a copy, since `net` may work in place.
        rows = len(joined)
        dtype = getattr(torch, self.dtype)
        if self.form in ("joined", "channels"):
            trailing = self.shapes[0][1:] if self.form == "channels" else ()
            parts = [joined.reshape(rows, -1, *trailing)]
        else:
            flat = joined.split([math.prod(shape) for shape in self.shapes], dim=1)
            parts = [x.reshape(rows, *shape) for x, shape in zip(flat, self.shapes, strict=True)]
        parts = [x.to(dtype, copy=True, memory_format=torch.contiguous_format) for x in parts]
        if self.form in ("sum", "mean"):
            parts = [combine(parts, self.form)]
        given = [part.cpu().numpy() for part in parts] if self.numpy else parts
        with without_cudnn() if self.recurrent else nullcontext():
            return self.net(given) if self.form == "list" else self.net(*given)

    def forward(self, joined: Tensor) -> Tensor:
        if self.pads and len(joined) == 1:
            return self(torch.cat([joined, joined]))[:1]
        return (
            unsaturated(lambda: self._answer(joined)) if self.unsaturates else self._answer(joined)
        )

    def _answer(self, joined: Tensor) -> Tensor:
        output = pick(self.call(joined), self.key).reshape(len(joined), -1)
        kept = output.dtype if output.dtype == torch.float64 else torch.float32
        return output.to(joined.device, kept, copy=True)

    def on_arrays(self, joined: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(joined)).detach().numpy()

    def simplest(self, rows: Tensor) -> Any:
        """`net` itself where it needs no adapting, which keeps the fast path of a plain top."""
        if self.numpy:
            return self.on_arrays
        plain = (self.form, self.dtype, self.key) == ("joined", "float32", None)
        if (
            plain
            and not (self.pads or self.unsaturates or self.recurrent)
            and isinstance(self.net, nn.Module)
        ):
            given = rows.clone()
            output = self.net(given)
            other = self.net(rows.clone())
            fresh = isinstance(output, Tensor) and output.data_ptr() != other.data_ptr()
            if fresh and output.dtype == torch.float32 and torch.equal(given, rows):
                return self.net
        return self


class Smoothed(nn.Module):
    """A top in half precision. It decides as `exact` does, which is the model as deployed.

    Wherever `smooth`, its copy in float32, decides alike, it gives that one's scores, since half
    precision would hide the small changes by which an attack finds its way.
    """

    def __init__(self, exact: OwnTop, exact_outputs: str, smooth: nn.Module, outputs: str) -> None:
        super().__init__()
        self.exact = exact
        self.exact_outputs = exact_outputs
        self.smooth = smooth
        self.outputs = outputs

    def forward(self, joined: Tensor, decision: Decision = HIGHEST) -> Tensor:
        def scores(values: Tensor, outputs: str) -> Tensor:
            plain = log_probabilities(values, outputs)
            if decision.threshold is None:
                return plain
            return decision.scores(plain.nan_to_num(), decision.flags(values, outputs))

        # Half precision overflows on values that a party can well send.
        exact = scores(self.exact(joined).nan_to_num(), self.exact_outputs)
        smooth = self.smooth(joined.clone()).reshape(len(joined), -1)
        return steered(exact, scores(smooth, self.outputs))


def steered(exact: Tensor, smooth: Tensor) -> Tensor:
    """Scores with the decisions of `exact`, and the slopes of `smooth`."""
    alike = exact.argmax(1, keepdim=True) == smooth.argmax(1, keepdim=True)
    return torch.where(alike, smooth, exact.detach() + (smooth - smooth.detach()))


def as_deployed(model: Any, adapted: OwnTop, rows: Tensor) -> OwnTop:
    """The user's top, called as `adapted` calls it, in its own precision and with every layer."""
    ways = _ways_to_call(model, adapted.shapes, rows.device, smooth=False)
    alike = (way for way in ways if (way.form, way.numpy) == (adapted.form, adapted.numpy))
    with users_code(lambda cause: failure(adapted.shapes, cause)):
        deployed = first_that_works(alike, lambda top: _answers(top, rows))
    deployed.key = adapted.key
    deployed.pads = adapted.pads
    return deployed


def adapt_top(
    model: Any,
    shapes: Sequence[tuple[int, ...]],
    exact: Tensor,
    labels: np.ndarray | None,
    found: Findings,
) -> OwnTop:
    """`exact` are joined embeddings. Their `labels` help to tell logits from other outputs."""
    rows = exact.float()
    require_callable(model, WHAT)
    join = model.join if isinstance(model, JoinedModule | JoinedFunction) else None
    if join:
        require_one_shape(shapes, join)
    with users_code(lambda cause: failure(shapes, cause, join)):
        ways = _ways_to_call(model, shapes, rows.device)
        top = first_that_works(ways, lambda top: _answers(top, rows))
        top.key = _choose(_answers(top, rows), labels, found)
        shape = pick(top.call(rows), top.key).shape
    if sum(size > 1 for size in shape[1:]) > 1:
        raise UserError(
            f"{WHAT} returns {tuple(shape[1:])} values for each sample. It must return one score "
            "for each class."
        )
    return top


def failure(shapes: Sequence[tuple[int, ...]], cause: str, join: str | None = None) -> str:
    if join:
        return (
            f"{WHAT} failed on the {join} of the embeddings, which has the shape {shapes[0]} for "
            f"each sample: {cause}. If it takes them side by side, use join=concat."
        )
    widths = [math.prod(shape) for shape in shapes]
    terms = f" ({' + '.join(map(str, widths))})" if 1 < len(widths) <= 12 else ""
    return (
        f"{WHAT} failed on joined embeddings of width {sum(widths)}{terms}: {cause}. It must take "
        "any number of samples, with the clients in order: as one (samples, width) argument, as a "
        "list, or as one argument for each. If it takes their sum or mean, say so with join."
    )


def _ways_to_call(
    model: Any, shapes: Sequence[tuple[int, ...]], device: torch.device, smooth: bool = True
) -> Iterator[OwnTop]:
    forms = ["joined", "list", "arguments"]
    if _wants_arguments(model):
        # First, since `sum(embeddings)` would hand the joined ones back as if they were logits.
        forms.insert(0, forms.pop())
    if len(shapes[0]) > 1 and len({shape[1:] for shape in shapes}) == 1:
        forms.append("channels")
    if isinstance(model, JoinedModule | JoinedFunction):
        forms = [model.join]
        model = model.net
    for copy in copies(model, WHAT, device, to_train=smooth):
        # The precision may lie in a closure or a plain attribute, where it cannot be seen. And a
        # top in float64 may begin with layers in float32, such as those that a defence has added.
        other = torch.float32 if copy.dtype == torch.float64 else torch.float64
        for numpy in (False,) if isinstance(model, nn.Module) else (True, False):
            for dtype in (copy.dtype, other):
                name = str(dtype).removeprefix("torch.")
                yield from (
                    OwnTop(copy.model, shapes, form=form, dtype=name, numpy=numpy) for form in forms
                )


def _wants_arguments(model: Any) -> bool:
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except (TypeError, ValueError):  # compiled code, whose number of arguments is fixed
        return False
    needed = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty
    ]
    named = [parameter for parameter in needed if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return len(named) > 1 or (
        not named and any(parameter.kind == parameter.VAR_POSITIONAL for parameter in needed)
    )


def _answers(top: OwnTop, rows: Tensor) -> dict[Key, Tensor]:
    """The outputs that have a row for each sample, whatever their number."""
    few, every = (tensors_in(top.call(x), len(x), SCORE_NAMES) for x in (rows[:5], rows))
    fitting = {
        key: tensor.reshape(len(rows), -1)
        for key, tensor in every.items()
        if tensor.shape[:1] == (len(rows),) and key in few and few[key].shape[:1] == (5,)
    }
    if not fitting:
        shape = tuple(next(iter(every.values())).shape)
        raise ValueError(f"it returned the shape {shape} for {len(rows)} samples")
    return fitting


def _choose(answers: dict[Key, Tensor], labels: np.ndarray | None, found: Findings) -> Key:
    """Of several outputs: the first with a score for each class, unless another does far better."""
    if len(answers) == 1 or labels is None:
        return next(iter(answers))
    scores = {key: x.cpu().double().numpy() for key, x in answers.items() if x.is_floating_point()}
    classes = max(2, len(np.unique(labels)))
    fitting = [key for key, x in scores.items() if max(2, x.shape[1]) >= classes] or list(answers)
    key = min(fitting, key=lambda key: max(2, answers[key].shape[1]))
    if key in scores:
        numbered = labels.clip(0)
        accuracy = {
            candidate: max(
                (predictions(scores[candidate], outputs) == numbered).mean()
                for outputs in ("logits", "probabilities")
            )
            for candidate in fitting
        }
        best = max(fitting, key=accuracy.__getitem__)
        majority = np.unique_counts(numbered).counts.max() / len(numbered)
        if accuracy[best] > max(accuracy[key], majority) + CLEAR_GAIN:
            key = best
    found.notes.append(
        f"{WHAT} returns several tensors, and {spoken(key)} was taken as its answer. If that is "
        "wrong, return a dict with the key 'logits'."
    )
    return key


def check_answers(top: OwnTop, rows: Tensor, found: Findings) -> None:
    def answer(some: np.ndarray) -> Tensor:
        return top(rows[some])

    if not repeats_itself(answer, len(rows)):
        raise UserError(
            f"{WHAT} answers the same input differently, so its own randomness would count as an "
            "attack's success. Make it deterministic in evaluation mode: give F.dropout "
            "training=self.training, and keep no state between calls. To audit noise as a defence, "
            "use InferenceDropout, ReplyNoise or Smoothing."
        )
    check_batches(answer, len(rows), WHAT, found)
    top.pads = not takes_one_row(answer, len(rows))


def read_outputs(top: OwnTop, rows: Tensor, stated: str, found: Findings) -> str:
    """Whether the top returns logits or probabilities."""
    near = top(rows)
    if near.isnan().any() or near.isposinf().any():
        raise UserError(f"{WHAT} returned NaN or infinite values. Check its weights.")
    # Small logits can pass for probabilities, but not on extreme embeddings too.
    far = near
    with suppress(Exception):
        far = torch.cat([top(rows * factor) for factor in (-100, -1, 100)])
    return meaning(near, far[far.isfinite().all(1)], stated, found)


def expose_logits(top: OwnTop, rows: Tensor, outputs: str) -> str:
    """Make `top` give logits wherever its probabilities would saturate. Returns what it gives."""
    if outputs == "logits":
        return outputs
    near = top(rows)
    if (shorter := without_last_layer(top.net, near.shape[1])) is not None:
        top.net = shorter
    elif is_saturated(near):
        top.unsaturates = True
    else:
        return outputs
    return "logits"


def note_if_flat(top: OwnTop, rows: Tensor, outputs: str, found: Findings) -> None:
    scale = torch.maximum(rows.std(0), rows.abs().mean(0) / 100)
    before = top(rows)
    after = top(rows + NUDGE * scale * torch.randn_like(rows))
    # With no more resolution than an attack gets.
    before, after = (log_probabilities(answer, outputs).float() for answer in (before, after))
    if (before == after).all(1).float().mean() >= FLAT_SHARE:
        found.notes.append(
            "The top's answer often stays exactly the same under a small change, as with trees, "
            "hard labels, tiny logits, and rounded or saturated probabilities. An attack that "
            "follows slopes, such as NES, then understates the exposure. Return logits if the "
            "model has them, and also try Square, Corner and LabelSearch."
        )


def check_rounding(top: OwnTop, exact: Tensor, outputs: str) -> None:
    """Embeddings cross the cut in float32. `exact` are those of float64 bottoms."""
    wide = OwnTop(top.net, top.shapes, form=top.form, dtype="float64", numpy=top.numpy)
    wide.key = top.key
    wide.unsaturates = top.unsaturates
    try:
        truth = wide(exact)
    except Exception:  # it takes only float32, so the user's own embeddings are rounded too
        return
    if _disagreement(truth, top(exact.float()), outputs) > 0.01:
        raise UserError(
            "The embeddings need more precision than float32, in which they are attacked: rounding "
            "them changes the top's predictions. Centre and scale them in the bottoms."
        )


def check_against_forward(
    whole: Callable[..., Any], inputs: Sequence[Tensor], joined: Tensor, outputs: str
) -> None:
    """`joined` is the top's answer for `inputs`. The network's own `forward` must agree."""
    for arguments in ([list(inputs)], inputs):
        try:
            answers = tensors_in(whole(*arguments), len(joined), SCORE_NAMES).values()
            same_shape = [x.reshape(len(x), -1) for x in answers if x.shape[:1] == (len(joined),)]
            same_shape = [x for x in same_shape if max(2, x.shape[1]) == max(2, joined.shape[1])]
        except Exception:  # it takes its features in a form of its own
            continue
        gaps = [
            _disagreement(own, joined, outputs, reading)
            for own in same_shape
            for reading in ("logits", "probabilities")
        ]
        if gaps and min(gaps) > 0.01:
            raise UserError(
                "The network's own forward predicts other classes than its top does on the joined "
                "outputs of its bottoms. Move every step of forward into `bottoms` or `top`."
            )


def _disagreement(
    first: Tensor, second: Tensor, outputs: str, first_as: str | None = None
) -> float:
    ours = predictions(second.cpu().double().numpy(), outputs)
    return float((predictions(first.cpu().double().numpy(), first_as or outputs) != ours).mean())
