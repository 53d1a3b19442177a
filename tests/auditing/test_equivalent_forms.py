"""However a model and its data are written down, the result is that of the plain form."""

import copy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch import nn

from tests.auditing.models import (
    SAMPLES,
    WIDTHS,
    Around,
    joined,
    plain_model,
    quick_audit,
    validated,
    with_client,
)
from vfl_repro.evasion import InferenceDropout, Smoothing, WhiteBox
from vfl_repro.evasion.top import Top

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
INDEX = [f"customer {number}" for number in range(SAMPLES)]


class Standardised(nn.Module):
    """Needs float64, for a mean that is neither a parameter nor a buffer."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.mean = copy.deepcopy(layer).double(), torch.tensor([1e9], dtype=float)

    def forward(self, x):
        return self.layer(x + self.mean - self.mean)


class Tabled(nn.Module):
    """Looks its first column up in a table, which holds that column's share of a linear layer."""

    def __init__(self, layer):
        super().__init__()
        rows = torch.arange(5.0)[:, None] * layer.weight[:, 0].detach()
        self.layer, self.table = layer, nn.Embedding.from_pretrained(rows)

    def forward(self, codes, numbers):
        return self.table(codes) + self.layer(nn.functional.pad(numbers, (1, 0)))


def mixed_frame(x):
    return pd.DataFrame(x.numpy(), index=INDEX).astype({0: "Int8", 1: "Float64", 2: "category"})


CLIENTS = {
    "plain": lambda b, x: (b, x),
    "script": lambda b, x: (torch.jit.script(b), x.numpy().astype(np.uint8)),
    "tuple": lambda b, x: (Around(b, lambda b, x: (b(x), x)), x.tolist()),
    "dict": lambda b, x: (Around(b, lambda b, x: {"input": x, "embedding": b(x)}), x.half()),
    "in place": lambda b, x: (Around(b, lambda b, x: b(x.mul_(2)[:, :] / 2)), x.bfloat16()),
    "squeezed": lambda b, x: (Around(b, lambda b, x: b(x).squeeze()[:, :]), x.long()),
    "float64": lambda b, x: (Standardised(b), x.numpy()),
    "parallel": lambda b, x: (nn.DataParallel(b), sparse.coo_array(x.numpy())),
    "frame": lambda b, x: (b, mixed_frame(x)),
    "objects": lambda b, x: (b, x.numpy().astype(object)),
    "two inputs": lambda b, x: (Tabled(b), (x[:, 0].to(torch.int8), x[:, 1:])),
    "named inputs": lambda b, x: (
        torch.jit.script(Tabled(b)),
        {"numbers": x[:, 1:].numpy().astype(int), "codes": x[:, 0].numpy().astype(np.int8)},
    ),
    "one dict": lambda b, x: (Around(b, lambda b, batch: b(batch["x"])), {"x": x}),
}
TOPS = {
    "plain": lambda top: top,
    "traced": lambda top: torch.jit.trace(top, torch.zeros(2, sum(WIDTHS))),
    "first of a tuple": lambda top: Around(top, lambda top, x: (top(x), x)),
    "last of a tuple": lambda top: Around(top, lambda top, x: (x.sum(), None, x, top(x))),
    "dict": lambda top: Around(top, lambda top, x: {"hidden": x, "logits": top(x)}),
    "object": lambda top: Around(top, lambda top, x: SimpleNamespace(loss=None, logits=top(x))),
    "list": lambda top: Around(top, lambda top, parts: top(torch.cat(parts, 1))),
    "arguments": lambda top: Around(top, lambda top, a, b, c: top(torch.cat([a, b, c], 1))),
    "float64": Standardised,
    "in place": lambda top: Around(top, lambda top, x: top(x.mul_(2) / 2)),
    "squeezed": lambda top: Around(top, lambda top, x: top(x).squeeze().log_softmax(1)),
    "softmax layer": lambda top: nn.Sequential(*top, nn.Softmax(1)),
    "softmax": lambda top: Around(top, lambda top, x: top(x).softmax(1)),
    "function of tensors": lambda top: lambda x: top(x).softmax(1),
    "log-probabilities": lambda top: lambda x: top(torch.from_numpy(x)).log_softmax(1).tolist(),
}
LABELS = {
    "plain": lambda y: y,
    "from 1": lambda y: y + 1.0,
    "one-hot": lambda y: np.eye(3)[y],
}


def rewritten(model, clients, top, labels="plain"):
    pairs = zip(clients, model["bottoms"], model["features"], strict=True)
    bottoms, features = zip(*(CLIENTS[form](b, x) for form, b, x in pairs), strict=True)
    labels = pd.DataFrame(LABELS[labels](model["labels"].numpy()), index=INDEX)
    top = TOPS[top](model["top"])
    return {"bottoms": bottoms, "top": top, "features": features, "labels": labels}


def assert_same_function(model, plain):
    own, embeddings = validated(model), joined(plain)
    torch.testing.assert_close(torch.cat(own.embeddings, 1), embeddings)
    assert own.test.labels.tolist() == plain["labels"].tolist()
    with torch.no_grad():
        for rows in (embeddings + 0.5, embeddings[:1]):
            found = Top(own.top, own.outputs)(rows.clone())
            torch.testing.assert_close(found, Top(plain["top"])(rows), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", CLIENTS)
def test_each_form_of_a_client(form):
    assert_same_function(rewritten(plain_model(), [form] * 3, "plain"), plain_model())


@pytest.mark.parametrize("form", TOPS)
def test_each_form_of_a_top(form):
    assert_same_function(rewritten(plain_model(), ["plain"] * 3, form), plain_model())


@cache
def plain_result(seed):
    return quick_audit(plain_model(seed), store=False)


@given(
    seed=st.integers(0, 2),
    clients=st.lists(st.sampled_from(list(CLIENTS)), min_size=3, max_size=3),
    top=st.sampled_from(list(TOPS)),
    labels=st.sampled_from(list(LABELS)),
)
def test_no_mix_of_forms_changes_a_result(seed, clients, top, labels):
    found = quick_audit(rewritten(plain_model(seed), clients, top, labels))
    expected = plain_result(seed)
    assert 0.05 < expected.metrics["asr"] < 0.95
    assert found.rounds.equals(expected.rounds)
    assert found.tables["arms"].equals(expected.tables["arms"])
    assert found.metrics["clean_accuracy"] == 1


@given(orders=st.lists(st.permutations(INDEX), min_size=3, max_size=3))
def test_the_order_of_a_party_s_rows_does_not_matter(orders):
    plain = plain_model()
    frames = [pd.DataFrame(x.numpy(), index=INDEX) for x in plain["features"]]
    shuffled = [frame.loc[order] for frame, order in zip(frames, orders, strict=True)]
    labels = pd.Series(plain["labels"], index=INDEX)
    assert_same_function(plain | {"features": shuffled, "labels": labels}, plain)


@pytest.mark.parametrize(
    "top",
    [
        lambda top: nn.Sequential(*top, nn.Sigmoid()),
        lambda top: Around(top, lambda top, x: top(x).sigmoid().squeeze()),
    ],
)
def test_one_probability_and_labels_of_either_sign(top):
    plain = plain_model(outputs=1)
    model = plain | {"top": top(plain["top"]), "labels": 2 * plain["labels"] - 1}
    assert_same_function(model, plain)
    assert validated(model).class_names == ["-1", "+1"]


@pytest.mark.parametrize(
    ("outputs", "squashed"),
    [
        (1, lambda top: nn.Sequential(*top, nn.Sigmoid())),
        (1, lambda top: Around(top, lambda top, x: torch.sigmoid(top(x)).squeeze(1))),
        (2, lambda top: Around(top, lambda top, x: nn.functional.softmax(top(x), dim=1)[:, 1])),
        (3, lambda top: Around(nn.Sequential(top, nn.Softmax(1)), lambda top, x: {"p": top(x)})),
        (3, lambda top: lambda x: top(torch.from_numpy(x)).softmax(-1).numpy()),
    ],
)
def test_probabilities_that_round_to_0_and_1_keep_the_slope_of_their_logits(outputs, squashed):
    plain = plain_model(outputs=outputs)
    for parameter in plain["top"].requires_grad_(False)[2].parameters():
        parameter *= 300
    model = plain | {"top": squashed(plain["top"])}
    own = validated(model)
    torch.testing.assert_close(
        Top(own.top, own.outputs)(joined(plain)), Top(plain["top"])(joined(plain))
    )
    assert "exactly the same" not in " ".join(own.notes)


def test_a_rule_that_overrides_a_sure_sigmoid_still_holds():
    def blocking(top, x):
        return torch.where(x[:, :1] > 50, 1.0, (300 * top(x)).sigmoid())

    plain = plain_model(outputs=1)
    own = validated(plain | {"top": Around(plain["top"], blocking)})
    rows = (500 * joined(plain)).index_fill(1, torch.tensor([0]), 51)
    assert (Top(plain["top"])(rows).argmax(1) == 0).any()
    assert (Top(own.top, own.outputs)(rows).argmax(1) == 1).all()


def test_a_top_that_sums_its_arguments_is_not_given_them_joined():
    class Sum(nn.Module):
        def forward(self, *logits):
            return sum(logits)

    own = validated(plain_model() | {"bottoms": [nn.Linear(4, 3)] * 3, "top": Sum()})
    torch.testing.assert_close(own.top(torch.cat(own.embeddings, 1)), sum(own.embeddings))


@pytest.mark.parametrize("takes_list", [False, True])
def test_feature_maps_reach_the_top_in_their_shape(takes_list):
    head = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Flatten()).requires_grad_(False)
    top = Around(head, lambda head, maps: head(torch.cat(maps, 1))) if takes_list else head
    model = plain_model() | {"bottoms": [nn.Unflatten(1, (1, 2, 2))] * 3, "top": top}
    rows = torch.cat(model["features"], 1)
    assert torch.equal(validated(model).top(rows), head(rows.view(-1, 3, 2, 2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_model_decides_in_its_own_precision(dtype):
    plain = plain_model()
    plain["top"][2].bias.data += 64  # which half precision keeps at the cost of the small weights
    bottoms = [bottom.to(dtype) for bottom in plain["bottoms"]]
    features = [share.to(dtype) for share in plain["features"]]
    model = plain | {"bottoms": bottoms, "top": plain["top"].to(dtype), "features": features}
    own = validated(model)
    embeddings = torch.cat(own.embeddings, 1)
    assert embeddings.equal(joined(model).float())
    expected = model["top"](joined(model)).argmax(1)
    assert Top(own.top)(embeddings).argmax(1).equal(expected)
    assert own.deployed.decisions(embeddings).tolist() == expected.tolist()
    assert (Top(own.top).first is not None) == (dtype == torch.float32)


@pytest.mark.parametrize("container", [np.asarray, pd.Series, lambda ids: ids.astype(float)])
def test_large_ids_arrive_unchanged(container):
    ids = 10**12 + np.arange(SAMPLES)
    hashed = Around(nn.Embedding(7, 4), lambda table, ids: table(ids.long() % 7))
    own = validated(with_client(plain_model(), 1, hashed, container(ids)))
    assert torch.equal(own.embeddings[0], hashed(torch.from_numpy(ids)))


def test_a_scikit_learn_model_brings_its_own_class_names():
    from sklearn.linear_model import LogisticRegression

    plain = plain_model()
    labels = np.array(["low", "high", "medium"])[plain["labels"]]
    top = LogisticRegression().fit(joined(plain).numpy(), labels)
    record = quick_audit(plain | {"top": top, "labels": labels})
    assert record.metrics["clean_accuracy"] == top.score(joined(plain).numpy(), labels)
    assert record.tables["classes"]["name"].tolist() == ["high", "low", "medium"]


def test_clients_may_be_given_by_name():
    plain, names = plain_model(), ["bank", "shop", "insurer"]
    bottoms = nn.ModuleDict(zip(names, plain["bottoms"], strict=True))
    features = dict(sorted(zip(names, plain["features"], strict=True)))
    record = quick_audit(plain | {"bottoms": bottoms, "features": features})
    assert record.details["client_names"] == names
    assert record.rounds.equals(plain_result(0).rounds)


@pytest.mark.parametrize(
    "part", [{"attack": WhiteBox()}, {"defense": Smoothing()}, {"defense": InferenceDropout()}]
)
def test_gradients_and_defences_pass_through_the_adapters(part):
    plain = plain_model()
    plain["top"].insert(2, nn.Dropout())
    model = rewritten(plain, ["two inputs", "named inputs", "float64"], "list")
    found, expected = (
        quick_audit(each, **part, training_features=each["features"]) for each in (model, plain)
    )
    assert found.rounds.equals(expected.rounds)


def test_the_users_modules_data_and_random_state_come_back_unchanged():
    plain = plain_model()
    plain["top"].insert(1, nn.BatchNorm1d(8))
    model = rewritten(plain, ["in place", "frame", "float64"], "softmax layer")
    model["features"][0].requires_grad_()
    modules = nn.ModuleList([*model["bottoms"], model["top"]])
    weights, features = copy.deepcopy((modules.state_dict(), model["features"]))
    text, state = repr(modules), torch.get_rng_state()
    quick_audit(model)

    torch.testing.assert_close(modules.state_dict(), weights, atol=0, rtol=0)
    assert repr(modules) == text
    assert all(module.training and not module._forward_pre_hooks for module in modules.modules())
    assert all(parameter.requires_grad for parameter in modules.parameters())
    assert torch.equal(model["features"][0], features[0])
    assert model["features"][1].equals(features[1])
    assert torch.equal(torch.get_rng_state(), state)
