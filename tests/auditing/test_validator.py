"""What would make a number wrong is refused, and what is doubtful gets a note."""

import itertools
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from tests.auditing.models import SAMPLES, Around, joined, plain_model, validated, with_client
from vfl_repro import UserError
from vfl_repro.support.runtime import seeded

PLAIN = plain_model()
FIRST = PLAIN["features"][0]
NAMES = [f"row {number}" for number in range(SAMPLES)]
CODES = np.arange(SAMPLES) % 5


def top(function):
    return PLAIN | {"top": Around(PLAIN["top"], function)}


def bottom(function):
    return with_client(PLAIN, 1, Around(PLAIN["bottoms"][0], function))


def frames(*indexes, labels=None):
    pairs = zip(PLAIN["features"], indexes, strict=True)
    features = [pd.DataFrame(x.numpy(), index=index) for x, index in pairs]
    own = PLAIN["labels"] if labels is None else pd.Series(PLAIN["labels"], index=labels)
    return PLAIN | {"features": features, "labels": own}


def counting(layer, x, calls=itertools.count()):  # noqa: B008
    return layer(x + next(calls))


def locked():
    layer = nn.Linear(4, 4)
    layer.lock = threading.Lock()
    return layer


def with_gap(x):
    return x.index_fill(0, torch.tensor([7]), torch.nan)


def far_from_zero():
    shifted = [Around(b, lambda b, x: b(x).double() + 1e9) for b in PLAIN["bottoms"]]
    centring = Around(PLAIN["top"], lambda top, x: top((x - 1e9).float()))
    centring.register_buffer("marker", torch.zeros(1, dtype=torch.float64))
    return PLAIN | {"bottoms": shifted, "top": centring}


REFUSED = {
    "top model answers the same input differently": [
        top(lambda top, x: top(nn.functional.dropout(x, 0.01))),
        top(counting),
    ],
    "Client 1's bottom model answers the same input differently": [bottom(counting)],
    "top model gives a sample an answer that depends on the other samples": [
        top(lambda top, x: top(x).softmax(0)),
        top(lambda top, x: top(x - x.mean(0))),
    ],
    "Client 1's bottom model gives a sample an answer that depends": [
        with_client(PLAIN, 1, nn.BatchNorm1d(4, track_running_stats=False)),
        with_client(PLAIN, 1, nn.GRU(4, 4)),
    ],
    "class numbers, not probabilities": [top(lambda top, x: top(x).argmax(1))],
    "not probabilities: they run from": [
        PLAIN | {"top": lambda rows: rows[:, 0]},
        PLAIN | {"outputs": "probabilities"},
    ],
    r"returns \(3, 3\) values for each sample": [top(lambda _, x: x.view(-1, 3, 3))],
    r"width 9 \(4 \+ 2 \+ 3\): it returned the shape": [top(lambda top, x: top(x).mean(0))],
    "Client 1's features have the code 5, but its bottom's table has codes 0 to 4": [
        with_client(PLAIN, 1, nn.Embedding(5, 4), np.append(CODES[1:], 5))
    ],
    "have the code -1": [with_client(PLAIN, 1, nn.Embedding(5, 4), CODES - 1)],
    "NaN or infinite values for 1 samples. Its features have 4": [
        with_client(PLAIN, 1, features=with_gap(FIRST)),
        with_client(PLAIN, 1, features=pd.DataFrame(with_gap(FIRST).numpy()).astype("Int64")),
        with_client(PLAIN, 1, features=np.ma.masked_invalid(with_gap(FIRST).numpy())),
    ],
    "Encode these columns first: 'town', 'born'": [
        with_client(
            PLAIN, 1, features=pd.DataFrame({"town": NAMES, "age": 3, "born": pd.Timestamp(0)})
        )
    ],
    r"above 2\^53 in column 'id'": [
        with_client(PLAIN, 1, features=pd.DataFrame({"id": 2**60 + CODES, "age": 0.5}))
    ],
    "rows of different lengths": [with_client(PLAIN, 1, features=[[1, 2], [3]] * 20)],
    "not clear which is the embedding": [bottom(lambda b, x: {"pooled": b(x), "hidden": x})],
    "returns no values": [bottom(lambda _, x: x[:, :0])],
    "top model is of type OrderedDict": [PLAIN | {"top": PLAIN["top"].state_dict()}],
    "cannot be copied": [with_client(PLAIN, 1, locked())],
    "more precision than float32": [far_from_zero()],
    "Client 2's features have the index of .* in another order": [
        frames(None, np.arange(SAMPLES)[::-1], None),
        frames(NAMES, NAMES[::-1], sorted(NAMES)),
        with_client(frames(NAMES, NAMES, NAMES, labels=NAMES[::-1]), 1, features=FIRST),
    ],
    "Client 2's features and the labels differ in their index": [
        frames(NAMES, [*NAMES[1:], "another"], NAMES, labels=NAMES)
    ],
    "labels go down to -1": [PLAIN | {"labels": PLAIN["labels"] - 1}],
    "labels must hold one class number": [
        PLAIN | {"labels": with_gap(PLAIN["labels"].float())},
        PLAIN | {"labels": np.full((SAMPLES, 3), 1)},
        PLAIN | {"labels": []},
    ],
    "Client 3's training features have 39 samples": [
        PLAIN | {"training": [FIRST, FIRST, FIRST[1:]]}
    ],
}
ONE_SCORE = plain_model(outputs=1)
NOTED = {
    "probabilities, not logits": [top(lambda top, x: top(x).softmax(1))],
    "Client 1's bottom model is random": [bottom(lambda b, x: b(x) + torch.randn(len(x), 4))],
    "stays exactly the same under a small change": [
        top(lambda top, x: top(x).softmax(1).round(decimals=3)),
        top(lambda top, x: top(x) / 1e7),
        top(lambda top, x: nn.functional.one_hot(top(x).argmax(1), 3)),
        ONE_SCORE
        | {"top": Around(ONE_SCORE["top"], lambda top, x: 1 / (1 + (-100 * top(x)).exp()))},
    ],
    "classes in another order": [
        PLAIN | {"labels": (PLAIN["labels"] + 1) % 3},
        ONE_SCORE | {"labels": 1 - ONE_SCORE["labels"]},
    ],
    "another threshold": [ONE_SCORE | {"top": Around(ONE_SCORE["top"], lambda t, x: t(x) + 9)}],
    "takes only float32": [with_client(PLAIN, 1, features=FIRST.double() + 1e9)],
    "which its bottom accepts": [
        with_client(bottom(lambda b, x: b(x.nan_to_num())), 1, features=with_gap(FIRST))
    ],
    "put in the order of client 1's features": [frames(NAMES, NAMES[::-1], NAMES)],
    "matched by position": [frames(NAMES, NAMES, NAMES, labels=range(SAMPLES))],
}


def cases(table):
    return [
        pytest.param(text, model, id=text) for text, models in table.items() for model in models
    ]


@pytest.mark.parametrize(("message", "model"), cases(REFUSED))
def test_what_would_make_a_number_wrong_is_refused(message, model):
    with pytest.raises(UserError, match=message):
        validated(model)


@pytest.mark.parametrize(("note", "model"), cases(NOTED))
def test_what_is_doubtful_runs_with_a_note(note, model):
    assert note in " ".join(validated(model).notes)


@pytest.mark.parametrize("model", [PLAIN, ONE_SCORE, frames(NAMES, NAMES, NAMES, labels=NAMES)])
def test_a_sound_model_gets_no_note(model):
    assert validated(model).notes == []


def test_small_logits_are_not_taken_for_a_probability():
    small = Around(nn.Identity(), lambda _, x: 0.5 + x[:, :1] / 20)
    assert 0 < small(joined(ONE_SCORE)).min() < small(joined(ONE_SCORE)).max() < 1
    assert validated(ONE_SCORE | {"top": small}).outputs == "logits"


def test_every_problem_is_listed_at_once_with_its_client():
    model = top(lambda top, x: top(nn.functional.dropout(x))) | {"labels": CODES}
    model = with_client(model, 1, features=with_gap(FIRST))
    model = with_client(model, 3, nn.Embedding(4, 3), CODES)
    with pytest.raises(UserError) as refusal:
        validated(model, names=["bank", "shop", "insurer"])
    head, *problems = str(refusal.value).splitlines()
    assert "4 problems" in head
    expected = ["Client 1 (bank)", "Client 3 (insurer)", "same input differently", "go up to 4"]
    assert all(text in problem for text, problem in zip(expected, problems, strict=True))


def test_training_frames_are_read_by_their_index_and_column_names():
    model = frames(NAMES, NAMES, NAMES)
    training = [*model["features"][:2], model["features"][2].iloc[::-1, ::-1]]
    found = validated(model, training=training)
    as_trained = PLAIN["features"][2].flip(1)
    assert np.array_equal(found.training[2], as_trained)
    assert np.array_equal(found.test.features[2], as_trained)


def test_a_test_frame_with_other_columns_than_in_training_is_refused():
    model = frames(NAMES, NAMES, NAMES)
    training = [*model["features"][:2], model["features"][2].rename(columns={0: "age"})]
    with pytest.raises(UserError, match=r"lacks \['age'\] and adds \[0\]"):
        validated(model, training=training)


def test_the_target_of_a_regression_is_named_as_such():
    with pytest.raises(UserError, match="Only classification"):
        validated(PLAIN | {"labels": PLAIN["labels"] + 0.25})


class Digits(nn.Module):
    def __init__(self, last="none", between=False):
        super().__init__()
        self.bottoms = nn.ModuleList(nn.Sequential(nn.Flatten(), nn.Linear(8, 4)) for _ in range(8))
        last = {
            "none": nn.Identity(),
            "softmax": nn.Softmax(1),
            "noise": Around(None, lambda _, x: x + torch.randn_like(x)),
        }[last]
        self.top, self.between = nn.Sequential(nn.Linear(32, 10, bias=False), last), between

    def forward(self, shares):
        rows = torch.cat([bottom(x) for bottom, x in zip(self.bottoms, shares, strict=True)], 1)
        return self.top(rows.relu() if self.between else rows)


def test_the_command_validates_a_model_in_the_same_way(run, tmp_path):
    with seeded(0):
        save_model(Digits(), tmp_path / "net.safetensors")
    own = ["model=own", f"model.network._target_={__name__}.Digits", "rounds=3", "plots=false"]
    own += [f"model.weights={tmp_path / 'net.safetensors'}", "threat.queries=45"]
    logits, softmax = run(*own), run(*own, "+model.network.last=softmax")
    assert softmax.rounds.equals(logits.rounds)
    assert "probabilities, not logits" in " ".join(softmax.notes)
    with pytest.raises(UserError, match="same input differently"):
        run(*own, "+model.network.last=noise")
    with pytest.raises(UserError, match="own forward predicts other classes"):
        run(*own, "+model.network.between=true")
