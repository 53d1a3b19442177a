"""What a top must do for an attack's success to mean something."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.federation.own import probes
from vfl_repro.federation.own.findings import Findings
from vfl_repro.federation.own.labels import predictions
from vfl_repro.federation.own.outputs import meaning, tensors_in
from vfl_repro.federation.own.top import saturation
from vfl_repro.federation.own.top.adapter import SCORE_NAMES, WHAT, OwnTop

NUDGE = 1e-3  # of a column's deviation: far above rounding, and far below a tree's splits
FLAT_SHARE = 0.1


def check_answers(top: OwnTop, rows: Tensor, found: Findings) -> None:
    def answer(some: np.ndarray) -> Tensor:
        return top(rows[some])

    if not probes.repeats_itself(answer, len(rows)):
        raise UserError(
            f"{WHAT} answers the same input differently, so its own randomness would count as an "
            "attack's success. Make it deterministic in evaluation mode: give F.dropout "
            "training=self.training, and keep no state between calls. To audit noise as a defence, "
            "use InferenceDropout, ReplyNoise or Smoothing."
        )
    probes.check_batches(answer, len(rows), WHAT, found)
    top.pads = not probes.takes_one_row(answer, len(rows))


def read_outputs(top: OwnTop, rows: Tensor, stated: str, found: Findings) -> str:
    """What the outputs are, once `top` gives logits wherever probabilities would saturate."""
    near = top(rows)
    if near.isnan().any() or near.isposinf().any():
        raise UserError(f"{WHAT} returned NaN or infinite values. Check its weights.")
    # Small logits can pass for probabilities, but not on extreme embeddings too.
    far = near
    with suppress(Exception):
        far = torch.cat([top(rows * factor) for factor in (-100, -1, 100)])
    outputs = meaning(near, far[far.isfinite().all(1)], stated, found)
    if outputs == "logits":
        return outputs
    if (shorter := saturation.without_last_layer(top.net, near.shape[1])) is not None:
        top.net = shorter
    elif saturation.is_saturated(near):
        top.unsaturates = True
    else:
        return outputs
    return "logits"


def note_if_flat(top: OwnTop, rows: Tensor, outputs: str, found: Findings) -> None:
    scale = torch.maximum(rows.std(0), rows.abs().mean(0) / 100)
    before, after = top(rows), top(rows + NUDGE * scale * torch.randn_like(rows))
    # With no more resolution than an attack gets.
    before, after = (
        saturation.log_probabilities(each, outputs).float() for each in (before, after)
    )
    if (before == after).all(1).float().mean() >= FLAT_SHARE:
        found.notes.append(
            "The top's answer often stays exactly the same under a small change, as with trees, "
            "hard labels, tiny logits, and rounded or saturated probabilities. An attack that "
            "follows slopes, such as NES, then understates the exposure. Return logits if the "
            "model has them, and also try Square, Corner and LabelSearch."
        )


def check_rounding(top: OwnTop, exact: Tensor, outputs: str) -> None:
    """Embeddings cross the cut in float32. `exact` are those of float64 bottoms."""
    wide = OwnTop(top.net, top.shapes, top.form, "float64", top.numpy)
    wide.key, wide.unsaturates = top.key, top.unsaturates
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
