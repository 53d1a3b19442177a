"""Models and rows as people really have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tests.auditing.models import joined, plain_model, validated
from vfl_repro import audit_inference, audit_leakage
from vfl_repro.federation.own.subject import OwnSubject, Samples
from vfl_repro.inference import Clusters, LabelDP
from vfl_repro.leakage.solve import Solve
from vfl_repro.models import OwnModel

BRIEF = {"epochs": 1, "attacks": {"clusters": Clusters()}}


def test_modules_that_were_trained_under_opacus_keep_their_hooks_and_are_measured():
    from opacus import GradSampleModule

    model = plain_model()
    expected = audit_inference(**model, **BRIEF).metrics["leak_accuracy"]
    wrapped = [GradSampleModule(bottom) for bottom in model["bottoms"]]
    GradSampleModule(model["top"])
    pairs = zip(wrapped, model["features"], strict=True)
    model["top"](torch.cat([bottom(share) for bottom, share in pairs], 1)).sum().backward()
    found = audit_inference(**model | {"bottoms": wrapped}, **BRIEF)
    assert found.metrics["leak_accuracy"] == expected
    assert model["top"][0]._forward_hooks


def network(seed):
    model = plain_model(seed)
    net = nn.Module()
    net.bottoms, net.top = nn.ModuleList(model["bottoms"]), model["top"]
    return net


@pytest.mark.parametrize("prefix", ["module.", "_module.", "module._orig_mod."])
def test_weights_load_whatever_wrapper_they_were_saved_from(prefix, tmp_path):
    saved = network(0).state_dict()
    save_file({prefix + name: weight for name, weight in saved.items()}, tmp_path / "w")
    loaded = OwnModel(network(1), tmp_path / "w").network.state_dict()
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


def test_a_weight_that_two_layers_share_loads(tmp_path):
    saved, blank = network(0), network(1)
    for net in (saved, blank):
        net.bottoms[1] = net.bottoms[0]
    save_model(saved, tmp_path / "w")
    assert OwnModel(blank, tmp_path / "w").network.bottoms[1].weight.equal(saved.bottoms[0].weight)


class Centred(nn.Module):
    def __init__(self, net, as_buffer):
        super().__init__()
        self.net = net
        if as_buffer:
            self.register_buffer("mean", torch.ones(4))
        else:
            self.mean = torch.ones(4)

    def forward(self, features):
        return self.net(features - self.mean)


@pytest.mark.parametrize(
    ("bottom", "epsilon"),
    [
        (Centred(nn.Linear(4, 4), as_buffer=True), None),
        (Centred(nn.Linear(4, 4), as_buffer=False), None),
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 1),
    ],
    ids=["buffer", "attribute", "batch norm"],
)
def test_there_is_no_epsilon_if_something_fitted_survives_the_redraw(bottom, epsilon):
    model = plain_model()
    model["bottoms"][0] = bottom
    assert audit_inference(**model, defense=LabelDP(1), **BRIEF).metrics["epsilon"] == epsilon


@pytest.mark.parametrize("by", ["copies", "people"])
def test_rows_that_belong_together_stay_in_one_split(by):
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(60), 4)
    other = rng.normal(size=240) if by == "people" else who % 7
    rows = Samples([who[:, None] * 1.0, other[:, None]], who % 2, who if by == "people" else None)
    bottoms = [nn.Identity(), nn.Identity()]
    subject = OwnSubject(
        bottoms, nn.Linear(2, 2), test=rows, training=rows, outputs=None, device="cpu"
    )
    data = subject.data
    splits = [data.train, data.validation, data.test]
    assert sum(len(np.unique(split.features[0])) for split in splits) == 60
    assert data.largest_group == 4
    frozen, choosing = subject.for_choosing()
    assert len(np.unique(frozen.training[0])) + len(np.unique(choosing.features[0])) == 60


def test_every_call_counts_a_one_hot_column_as_one_cell():
    rng = np.random.default_rng(0)
    tables = [pd.DataFrame(rng.choice(list("abcd"), (200, 2)), columns=[*x]) for x in ("pq", "st")]
    frames = [pd.get_dummies(table).astype("float32") for table in tables]
    bottoms, top = [nn.Linear(8, 20) for _ in frames], nn.Linear(40, 2)
    rows = Samples(frames, frames[0]["p_a"])
    alone = audit_leakage(bottoms, top, *rows[:2], images=16, inversion=Solve(steps=1))
    assert alone.tables["columns"]["column"].tolist() == list("pqst")
    audited = OwnSubject(bottoms, top, test=rows, training=rows, outputs=None, device="cpu")
    assert audited.clients == audited.data.clients
    assert [client.categorical for client in audited.clients] == [("p", "q"), ("s", "t")]


def test_the_deployed_top_keeps_its_last_layer():
    model = plain_model()
    model["top"] = nn.Sequential(*model["top"], nn.Softmax(1))
    frozen = validated(model)
    assert (frozen.outputs, frozen.deployed.outputs) == ("logits", "probabilities")
    assert frozen.deployed.top(joined(model)).equal(model["top"](joined(model)))
