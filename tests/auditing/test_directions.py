"""Hidden positives and false alarms, on a linear model whose answers can be worked out by hand."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from tests.auditing.federations import QUICK
from vfl_repro import UserError, audit, audit_federation
from vfl_repro.data.positives import class_named
from vfl_repro.evasion import Square, Threat

ROWS = 240
WEIGHTS = {"debt": 6.0, "age": 2.0, "spent": 1.0, "job_clerk": 0.0, "job_cook": 0.5}
BIAS = -7.5
THRESHOLD = 0.2
BORDER = np.log(THRESHOLD / (1 - THRESHOLD))


def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((ROWS, 3)), columns=["debt", "age", "spent"])
    frame.iloc[:2] = [[0.0] * 3, [1.0] * 3]
    jobs = pd.get_dummies(pd.DataFrame({"job": rng.choice(["clerk", "cook"], ROWS)}), dtype=float)
    return frame.join(jobs).astype(np.float32)


FRAME = table()
LOGITS = (FRAME @ pd.Series(WEIGHTS)).to_numpy() + BIAS
FLAGGED = LOGITS >= BORDER
LABELS = (FLAGGED ^ (np.arange(ROWS) % 10 == 5)).astype(int)  # so a tenth is decided wrongly
CAUGHT = FLAGGED & (LABELS == 1)


def federation(bias=BIAS):
    top = nn.Linear(5, 1).requires_grad_(False)
    top.weight.copy_(torch.tensor([list(WEIGHTS.values())]))
    top.bias.fill_(bias)
    shares = {"bank": FRAME[["debt"]], "shop": FRAME.drop(columns="debt")}
    bottoms = {"bank": nn.Identity(), "shop": nn.Identity()}
    model = {"bottoms": bottoms, "top": top}
    return model | {"features": shares, "labels": LABELS, "training_features": shares}


def audited(fixed, bias=BIAS, **settings):
    threat = {"reach": "features", "trusted": ["bank"], "fixed": fixed, "queries": 20}
    settings = QUICK | {"threshold": THRESHOLD, "precision": 0} | settings
    return audit_federation(**federation(bias), threat=threat, **settings)


def by_hand(free):
    """The share of caught positives that can be hidden, and that of negatives that can alarm."""
    own = FRAME[free] @ pd.Series(WEIGHTS)[free]
    lowest = LOGITS - own
    highest = lowest + sum(WEIGHTS[name] for name in free)
    return (lowest < BORDER)[CAUGHT].mean(), (highest >= BORDER)[~FLAGGED & (LABELS == 0)].mean()


def test_each_direction_is_what_the_free_columns_allow():
    limits = {"recall": ">=0.5", "hidden_rate": "<=0.01", "certified_recall": ">=0.1"}
    narrowed = [{"hidden_rate_high": "<=0.9", "reach": reach} for reach in ("features", "any")]
    record = audited(["age", "job"], require=[limits, *narrowed], examples=2)
    metrics = record.metrics
    hidden, alarmed = by_hand(["spent"])
    assert record.details["decision"] == {"positive": "1", "threshold": THRESHOLD}
    assert metrics["recall"] == pytest.approx(CAUGHT.sum() / LABELS.sum())
    assert metrics["false_alarm_rate"] == pytest.approx(FLAGGED[LABELS == 0].mean())
    assert metrics["hidden_rate"] == pytest.approx(hidden)
    assert metrics["hidden_rate_low"] < hidden < metrics["hidden_rate_high"]
    assert metrics["alarmed_rate"] == pytest.approx(alarmed)
    assert metrics["robust_recall"] == pytest.approx(metrics["recall"] * (1 - hidden))
    assert metrics["certified_recall"] == pytest.approx(metrics["robust_recall"])
    passed = [verdict["passed"] for verdict in record.details["gate"]]
    assert passed == [True, False, True, True, False]

    findings = record.tables["findings"].set_index("id")
    assert findings.loc["features 1", ["severity", "hidden"]].tolist() == pytest.approx(
        [hidden] * 2
    )
    assert findings.loc["features 1", "caught"] == CAUGHT.sum()
    assert findings.loc["any 1", "hidden"] == 1  # fixed columns do not bind its messages
    assert any("does not bind" in note for note in record.notes)
    examples = record.tables["examples"]
    assert set(examples["column"]) == {"spent"}
    assert examples["truth"][0] == "1"


@pytest.mark.parametrize(
    ("fixed", "free"),
    [(["spent"], ["age", "job_clerk", "job_cook"]), (["age", "spent", "job"], [])],
)
def test_the_evasion_study_gives_the_same_figures(fixed, free):
    threat = Threat(reach="features", corrupt=1, trusted=["bank"], fixed=fixed, queries=20)
    settings = {"rounds": 1, "attack": Square(), "certify": True, "bracket": 0}
    metrics = audit(**federation(), threat=threat, threshold=THRESHOLD, **settings).metrics
    assert (metrics["hidden_rate"], metrics["alarmed_rate"]) == pytest.approx(by_hand(free))
    assert metrics["certified_recall"] == metrics["robust_recall"]


def test_a_model_that_flags_nobody_is_not_proved_safe():
    record = audited([], bias=-100.0, require={"hidden_rate": "<=0.1"})
    assert "proved safe" not in set(record.tables["exposure"]["status"])
    assert record.metrics["recall"] == 0
    assert record.metrics["hidden_rate"] is None
    assert not record.metrics["passed"]


def test_a_doubt_on_the_attacks_withholds_what_they_left_standing():
    given = federation() | {"training_features": None}
    threat = {"reach": "features", "trusted": ["bank"], "fixed": ["age"], "queries": 20}
    record = audit_federation(**given, threat=threat, threshold=THRESHOLD, **QUICK)
    assert record.metrics["recall"] > 0.5
    for name in ("hidden_rate", "hidden_rate_high", "robust_recall", "certified_recall_low"):
        assert record.metrics[name] is None
    assert record.tables["findings"].set_index("id").loc["features 1", "hidden_high"] == 1


def test_a_few_attacked_positives_give_no_share():
    record = audited(["age", "job"], pool=10, require={"hidden_rate": "<=0.9"})
    assert record.metrics["hidden_rate"] is None
    assert record.metrics["hidden_rate_high"] > 0.3
    assert not record.metrics["passed"]


def test_a_wrong_column_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'spent'"):
        audited(["spend"])


@pytest.mark.parametrize(
    ("given", "names", "number"),
    [
        ("yes", "no yes", 1),
        (1, "1 2", 0),
        (1, "no yes", 1),
        (True, "False True", 1),
        (1, "0.0 1.0", 1),
    ],
)
def test_a_class_goes_by_its_name(given, names, number):
    assert class_named(given, names.split()) == number


@pytest.mark.parametrize(("given", "names"), [(3.1, "3.1 3.10"), (0, "1 2"), ("Yes", "no yes")])
def test_a_name_that_is_wrong_or_ambiguous_is_refused(given, names):
    with pytest.raises(UserError, match="positive="):
        class_named(given, names.split())
