"""A rule of the gate judges the class, party, threat or check that it names, and no other."""

import pytest
import torch

from tests.auditing.federations import QUICK, linear
from vfl_repro import UserError, audit_federation
from vfl_repro.auditing.study import AuditStudy
from vfl_repro.federation.check import Finding
from vfl_repro.records.declaration import Check, Metric
from vfl_repro.records.doubts import BEATEN, Doubt
from vfl_repro.studies.configs import compose

THREAT = {"clip": True, "trusted": ["bank"], "queries": 16, "reach": "bounded", "beta": 0.02}
NOT_BROKEN = {"verdict": "not broken"}


def audited(model, require, **settings):
    given = QUICK | {"training_features": model[2], "threat": THREAT} | settings
    return audit_federation(*model, require=require, **given)


def passes(record):
    return [verdict["passed"] for verdict in record.details["gate"]]


def test_a_rule_judges_its_own_party_threat_and_coalition():
    half = {"robust_accuracy": ">=0.5"}
    expected = [
        (half, True),
        (half | {"reach": "all"}, False),
        (half | {"reach": "all", "party": "post"}, True),
        (half | {"reach": "any", "party": ["post", 2]}, False),
        (half | {"beta": 1.0, "corrupt": 1}, False),
        ({"verdict": "proved safe", "party": "post", "check": "evasion"}, True),
        (NOT_BROKEN | {"check": "evasion"}, False),
    ]
    record = audited(linear([1.0, 0.6, 0.1, 0.0], rows=100), [rule for rule, _ in expected])
    assert passes(record) == [passed for _, passed in expected]
    assert record.metrics["passed"] is False
    assert record.rounds["task"][1].endswith("nudging by 2%")
    assert record.rounds["task"][2].endswith("sending anything")
    cells = record.tables["exposure"].set_index(["who", "threat"])["value"]
    worst = cells["Any 2 parties together", "sending anything"]
    text = record.details["gate"][1]["text"]
    assert f"is {worst:.4g} with Any 2 parties together, sending anything, the worst of 3" in text


def one_sided(rare=60):
    """The shop sends 0 and may send up to 2, so it can only turn class 0 into class 1."""
    bottoms, top, features, _ = linear([1.0, 1.0], rows=240 + rare)
    features["bank"] = torch.cat([torch.full((240, 4), -0.5), torch.full((rare, 4), 0.5)])
    training = {"bank": features["bank"], "shop": features["shop"] + 1}
    training["shop"][0] = 0
    features["shop"] = torch.zeros(240 + rare, 4)
    labels = (features["bank"][:, 0] > 0).long()
    return (bottoms, top, features, labels), {"training_features": training}


def test_a_rule_judges_its_own_class():
    model, training = one_sided()
    rules = [
        {"robust_accuracy": ">=0.9", "certified_accuracy_low": ">=0.9", "class": 1},
        {"verdict": "proved safe", "class": "1"},
        {"robust_accuracy": ">=0.1", "class": 0},
        {"robust_accuracy": ">=0.1", "class": "all"},
        NOT_BROKEN | {"class": 0},
    ]
    rules = [rule | {"reach": "any"} for rule in rules] + [{"clean_accuracy": ">=1", "class": 0}]
    assert passes(audited(model, rules, **training)) == [True] * 3 + [False] * 3 + [True]


def test_a_rule_judges_each_direction_apart():
    model, training = one_sided()
    rule = {"hidden_rate_high": "<0.1", "alarmed_rate": "<0.1", "reach": "all", "party": "shop"}
    assert passes(audited(model, rule, **training)) == [True, False]


def test_a_class_of_few_rows_passes_only_with_its_whole_interval():
    model, training = one_sided(rare=4)
    rules = [{"robust_accuracy": limit, "class": 1} for limit in (">=0.9", ">=0.2")]
    record = audited(model, rules, **training)
    assert passes(record) == [False, True]
    assert "so few rows" in record.details["gate"][0]["text"]


def test_a_doubt_fails_every_rule_that_it_touches():
    rules = [
        {"robust_accuracy": ">=0", "party": "shop"},
        {"certified_accuracy": ">=0", "class": 1},
        NOT_BROKEN | {"class": 1, "reach": "bounded"},
    ]
    record = audited(linear([1.0, 0.0], rows=100), rules, training_features=None)
    assert passes(record) == [False] * 3
    assert all("Pass training_features" in verdict["text"] for verdict in record.details["gate"])


def test_sampling_goes_on_while_the_limit_of_a_rule_is_within_its_interval():
    model = linear([1.0, 0.1], rows=1000)

    def sampled(limit):
        rule = {"robust_accuracy": f">={limit}", "class": 1, "reach": "any"}
        record = audited(model, rule, precision=0.5)
        return record.tables["findings"].set_index("id").loc["any 1"]

    clear = sampled(0.1)
    assert clear["samples"] == 200 < sampled(clear["value"])["samples"]


def test_a_rule_on_a_leak_judges_its_own_party():
    def measure(examination, party):
        value = 0.9 if party == 1 else 0.1
        doubts = [Doubt(BEATEN, "A reader does better.", ["harm"])] if party == 3 else []
        figures = {"value": value, "low": value, "high": value, "baseline": 0.1}
        return Finding(metric="harm", samples=100, doubts=doubts, **figures)

    metrics = [Metric("harm", worse="higher")]
    check = Check(name="own", title="Own", assumption="looks", metrics=metrics, measure=measure)
    limits = {"harm": "<0.5"}, NOT_BROKEN | {"check": "own"}
    rules = [limit | {"party": name} for limit in limits for name in ("shop", "phone", "post")]
    model = linear([1.0] * 4, rows=60)
    record = audited(model, [*rules, *limits], checks=[check], training_labels=model[3])
    assert passes(record) == [False, True, False] * 2 + [False, False]


def test_the_command_line_spells_a_rule_as_python_does():
    typed = """+require=[{verdict:not broken,class:'3.10, "x"'},{leak_auc:"<0.7",party:my shop}]"""
    rules = [NOT_BROKEN | {"class": '3.10, "x"'}, {"leak_auc": "<0.7", "party": "my shop"}]
    given = compose(["study=audit", typed])[0]["require"]
    assert AuditStudy(require=given).requirements == AuditStudy(require=rules).requirements


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"robust_accuracy": ">0", "klass": 1}, "Did you mean 'class'"),
        ({"robust_accuracy": ">0", "class": None}, "names nothing"),
        ({"robust_accuracy": ">0", "party": []}, "names nothing"),
        ({"robust_accuracy": ">0", "class": "2"}, "require.class=2 is not a class"),
        ({"robust_accuracy": ">0", "party": "shops"}, "Did you mean 'shop'"),
        ({"robust_accuracy": ">0", "party": "bank"}, "is trusted"),
        ({"robust_accuracy": ">0", "reach": "feature"}, "Did you mean 'features'"),
        ({"robust_accuracy": ">0", "reach": "any", "beta": 0.1}, "needs reach:bounded"),
        ({"robust_accuracy": ">0", "corrupt": 2}, "largest coalition"),
        ({"balanced_robust_accuracy": ">0", "class": 1}, "class does not apply"),
        ({"clean_accuracy": ">0", "party": "shop"}, "party does not apply"),
        ({"party": "shop"}, "Give a metric"),
        ({"verdict": "broken"}, "worst status that may pass"),
        (NOT_BROKEN, r"which you mean: check:\[evasion\]"),
        (NOT_BROKEN | {"check": "evasoin"}, "Did you mean 'evasion'"),
        (NOT_BROKEN | {"check": "labels", "reach": "any"}, "reach does not apply"),
        ([], "Give a metric"),
    ],
)
def test_a_wrong_rule_is_refused_before_any_work(rule, message, monkeypatch):
    monkeypatch.setattr("vfl_repro.auditing.run.defended", None)
    with pytest.raises(UserError, match=message):
        audited(linear([1.0, 1.0], rows=20), rule)


def test_the_command_refuses_a_wrong_class_before_it_builds_a_model(run, monkeypatch):
    monkeypatch.setattr("vfl_repro.studies.job.Job.subject", None)
    with pytest.raises(UserError, match="class=seven is not a class"):
        run("study=audit", '+require={robust_accuracy:">=0.5",class:seven}')
