import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from vfl_repro import Threat, UserError, audit, read_record
from vfl_repro.evasion import SignHunter, Smoothing, WhiteBox
from vfl_repro.support.runtime import seeded

QUICK = {"threat": Threat(corrupt=1, queries=30), "attack": SignHunter(), "rounds": 12}


@pytest.fixture
def model():
    """Three clients of different widths, of which the top listens only to the second."""
    with seeded(0):
        features = [torch.randn(60, width) for width in (3, 4, 2)]
        bottoms = [
            nn.Sequential(nn.Linear(x.shape[1], width), nn.BatchNorm1d(width))
            for x, width in zip(features, (2, 5, 3), strict=True)
        ]
        top = nn.Linear(10, 3)
    with torch.no_grad():
        top.weight[:, :2] = top.weight[:, 7:] = 0
        frozen = [copy.deepcopy(bottom).eval() for bottom in bottoms]
        labels = top(torch.cat([b(x) for b, x in zip(frozen, features, strict=True)], 1)).argmax(1)
    return {"bottoms": bottoms, "top": top, "features": features, "labels": labels}


@pytest.mark.usefixtures("brief_attacks")
def test_audit_names_the_exposed_client_and_leaves_the_modules_alone(model, tmp_path):
    modules = nn.ModuleList([*model["bottoms"], model["top"]])
    before = copy.deepcopy(modules.state_dict())
    result = audit(**model, **QUICK, client_names=["a", "billing", "c"], output_dir=tmp_path)

    assert result.metrics["clean_accuracy"] == 1
    assert result.metrics["best_clients"] == [2]
    low, high = result.metrics["best_asr_interval"]
    assert 0 < low < result.metrics["best_asr"] <= high
    assert result.tables["arms"]["asr"].tolist()[1:] == [0, 0]
    assert read_record(tmp_path).metrics == result.metrics
    assert "The most exposed: billing" in (tmp_path / "report.html").read_text()
    assert all(module.training for module in modules.modules())
    assert all(p.requires_grad and p.grad is None for p in modules.parameters())
    assert all(torch.equal(before[name], value) for name, value in modules.state_dict().items())


@pytest.mark.usefixtures("brief_attacks")
def test_a_function_gives_the_same_result_as_its_module(model):
    def probabilities(rows):
        return model["top"](torch.from_numpy(rows)).softmax(1).detach().numpy()

    frames = [pd.DataFrame(x.double().numpy()) for x in model["features"]]
    as_function = audit(**model | {"top": probabilities, "features": frames}, **QUICK)
    assert as_function.rounds.equals(audit(**model, **QUICK).rounds)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_whole_numbers_and_weight_norm_work_as_users_have_them():
    counts = pd.DataFrame(np.arange(40).reshape(20, 2) % 5)
    bottoms = [nn.utils.weight_norm(nn.Linear(2, 3)), nn.Embedding(5, 2)]
    result = audit(bottoms, nn.Linear(7, 1), [counts, counts], np.arange(20) % 2, **QUICK)
    assert result.tables["clients"]["embedding_width"].tolist() == [3, 4]


def test_samples_already_at_the_goal_count_only_in_asr_all(model):
    result = audit(**model | {"labels": (model["labels"] + 1) % 3}, **QUICK)
    assert result.metrics["asr"] is None
    assert result.metrics["asr_all"] == 1
    assert result.metrics["queries"] == 0


@pytest.mark.usefixtures("brief_attacks")
def test_users_text_stays_text(model, tmp_path):
    names = ["=1+1", "<script>alert(1)</script>", "$\\frac$ [/bold]"]
    audit(**model, **QUICK, client_names=names, output_dir=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "1,'=1+1," in (tmp_path / "clients.csv").read_text()
    assert read_record(tmp_path).tables["clients"]["name"].tolist() == names


def thirds(rows):
    return np.full((len(rows), 3), 1 / 3)


def cautious(rows):
    if len(rows) == 2:
        raise ValueError("not in pairs")
    return thirds(rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top": lambda rows: thirds(rows) * np.nan}, "returned NaN"),
        ({"top": lambda rows: rows[:, :3]}, "not probabilities"),
        ({"top": nn.Linear(4, 3)}, "width 10"),
        ({"bottoms": [nn.Linear(9, 2)] * 3}, "Client 1's bottom model failed"),
        ({"features": [torch.full((60, n), torch.inf) for n in (3, 4, 2)]}, "Client 1.*NaN"),
        ({"labels": np.zeros(59)}, "60 samples, but there are 59"),
        ({"labels": np.full(60, 3)}, "3 classes"),
        ({"labels": ["a"] * 60}, "arrays of numbers"),
        ({"client_names": ["a"]}, "one of each per client"),
        ({"defense": Smoothing()}, "training_features"),
        ({"top": thirds, "attack": WhiteBox()}, "torch module"),
        ({"top": cautious}, "failed during the run: not in pairs"),
        ({"bottoms": nn.Linear(3, 2)}, "where a list is needed"),
        ({"round": 3}, "Did you mean 'rounds'"),
    ],
)
def test_bad_input_is_named(model, change, message):
    with pytest.raises(UserError, match=message):
        audit(**model | QUICK | change)
