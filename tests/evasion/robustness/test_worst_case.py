import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.evasion.robustness.models import QUICK, Net, audited, table, trained
from tests.evasion.toy import attacker, toy_victim
from vfl_repro import Threat, UserError, audit, evasion
from vfl_repro.analysis.report import run_report
from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.worst_case import GLANCE, UnsoundError, worst_case
from vfl_repro.support.runtime import seeded

THREATS = [
    {"beta": 0.25},
    {"beta": 0.15, "corrupt": 2, "goal": "targeted"},
    {"beta": 0.2, "range": "pool"},
    {"beta": 0.3, "range": "value"},
    {"reach": "any", "clip": True},
    {"reach": "features", "share": 0.3},
]


def notes(record):
    return " ".join(record.notes)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_no_attack_breaks_a_proved_sample_and_the_figures_are_in_order(threat):
    seed = THREATS.index(threat)
    attack = (evasion.WhiteBox(10), evasion.Square())[seed % 2]
    given = {"attack": attack, "attack_seed": seed, "pool": 10, "pool_seed": seed}
    record = audited(threat, measure_arms=True, certify=True, **given)
    found = record.metrics
    arms = record.tables["arms"]
    assert 0 <= found["certified_accuracy"] <= found["robust_accuracy"] <= found["pool_accuracy"]
    assert found["certified_accuracy"] > 0 or "reach" in threat
    assert (arms["asr"] <= arms["asr_bound"]).all()
    assert found["best_asr"] <= found["asr_bound"] == arms["asr_bound"].max()
    outcomes = record.tables["samples"]["outcome"]
    assert (outcomes == "proved").mean() == found["certified_accuracy"]
    assert outcomes.isin(["proved", "undecided"]).mean() == found["robust_accuracy"]
    classes = record.tables["classes"]
    in_pool = record.tables["samples"]["label"].value_counts()
    for name in ("robust_accuracy", "certified_accuracy"):
        assert (classes[name] * in_pool).sum() / 10 == pytest.approx(found[name])


@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), beta=st.floats(0.02, 0.3))
def test_no_attack_breaks_what_is_proved_of_a_random_top(seed, beta):
    with seeded(seed):
        net = Net().eval()
        net.top[2].bias.data.zero_()
    features = table(12, 1)[0]
    given = net.bottoms, net.top, features, net(features).argmax(1)
    chosen = {"attack": evasion.WhiteBox(10), "measure_arms": True, "certify": True} | QUICK
    found = audit(*given, threat=Threat(beta=beta, queries=40), **chosen).metrics
    assert found["robust_accuracy"] - 0.1 <= found["certified_accuracy"] <= found["robust_accuracy"]


def test_the_bracket_grows_from_proved_to_broken_and_is_drawn():
    record = audited({"beta": 0.6}, certify=True, pool=14, bracket=12)
    table = record.tables["bracket"]
    assert table["size"].tolist() == pytest.approx([0.0375, 0.075, 0.15, 0.3, 0.6, 1.2])
    assert table[["wrong", "broken", "undecided", "proved"]].sum(axis=1).tolist() == pytest.approx(
        [1] * 6
    )
    assert table["broken"].is_monotonic_increasing
    assert table["proved"].is_monotonic_decreasing
    assert min(table["proved"].iloc[0], table["broken"].iloc[-1]) > 0.9
    assert table["undecided"].between(0, 0.3).all()
    assert "Broken, undecided and proved" in run_report(record)


def test_a_proved_sample_that_an_attack_breaks_stops_the_run(monkeypatch, run):
    monkeypatch.setattr(bounds, "crown", lambda *given: bounds.interval(*given) + 1e6)
    with pytest.raises(UnsoundError, match="proved safe from clients"):
        run("model.epochs=1", "rounds=1", "pool=8", "threat.beta=1", "certify=true")
    found = audited({"beta": 1}, certify=True).metrics
    assert found["certified_accuracy"] is found["asr_bound"] is None
    assert found["robust_accuracy"] < 0.5


def test_robust_accuracy_is_the_worst_over_arms_and_attacks_whatever_the_run_s_own():
    weak = {"beta": 0.4, "queries": 22}
    alone = audited(weak, measure_arms=True)
    exact = audited(weak, certify=True).metrics["certified_accuracy"]
    weakest_arm = alone.metrics["pool_accuracy"] * (1 - alone.tables["arms"]["asr"].max())
    assert alone.metrics["robust_accuracy"] == pytest.approx(exact, abs=0.03)
    assert alone.metrics["robust_accuracy"] < weakest_arm


@pytest.mark.parametrize(
    "given", [{"measure_arms": False}, {"measure_arms": False, "certify": True}]
)
def test_without_every_arm_there_is_no_robust_accuracy(given):
    record = audited({}, **given)
    assert record.metrics["robust_accuracy"] is None
    assert (record.metrics["certified_accuracy"] is not None) == ("certify" in given)
    assert "No robust_accuracy" in notes(record)


def test_with_many_arms_robust_accuracy_must_be_asked_for(monkeypatch):
    assert audited({}, rounds=15).metrics["robust_accuracy"] is not None
    monkeypatch.setattr("vfl_repro.evasion.rounds.robustness.FEW_ARMS", 2)
    record = audited({}, rounds=15)
    assert record.details["all_arms_measured"]
    assert record.metrics["robust_accuracy"] is None
    assert "measure_arms=true" in notes(record)


def test_a_targeted_attack_alone_gives_no_robust_accuracy():
    assert audited({"goal": "targeted"}, measure_arms=True).metrics["robust_accuracy"] is None


class Staircase(nn.Module):
    def forward(self, rows):
        return (rows * 100).round() / 100


def masked():
    net = copy.deepcopy(trained())
    net.top.insert(1, Staircase())
    return net


@pytest.mark.usefixtures("hasty_student")
def test_masked_gradients_make_a_model_no_safer():
    gradients = {"attack": evasion.WhiteBox(restarts=1), "measure_arms": True}
    plain, hidden = (audited({"beta": 0.4}, net, **gradients).metrics for net in (None, masked()))
    assert hidden["asr"] == 0 < plain["asr"]
    assert hidden["robust_accuracy"] == pytest.approx(plain["robust_accuracy"], abs=0.03)


class Rounded(evasion.LabelOnly):
    pass


@pytest.mark.parametrize(
    ("threat", "given", "reason"),
    [
        ({}, {"net": masked}, "round in Staircase (layer 1)"),
        ({}, {"defense": evasion.ReplyNoise}, "a randomised server"),
        ({}, {"defense": Rounded}, "the defence Rounded"),
        ({"reach": "any", "clip": False}, {}, "a server that accepts any value"),
    ],
)
def test_without_a_bound_a_note_says_why_and_the_run_goes_on(threat, given, reason):
    record = audited(threat, certify=True, **{name: make() for name, make in given.items()})
    assert f"No certificate: there is no bound for {reason}" in notes(record)
    assert record.metrics["certified_accuracy"] is record.metrics["asr_bound"] is None
    assert record.metrics["asr"] is not None


@pytest.mark.parametrize("server", [evasion.LabelOnly(), evasion.ManifoldProjection(8, 100)])
def test_a_deterministic_defence_is_certified_as_it_decides(server):
    found = audited({"beta": 0.1}, defense=server, certify=True, pool=8).metrics
    assert 0.3 < found["certified_accuracy"] <= found["robust_accuracy"]


class Listed(nn.Module):
    def __init__(self, top):
        super().__init__()
        self.top = top

    def forward(self, parts):
        return (self.top(torch.cat(parts, dim=1)) * 30).softmax(1)


def test_a_top_of_another_form_gets_the_same_certificates():
    net = copy.deepcopy(trained())
    net.top = Listed(net.top)
    plain, other = (audited({"beta": 0.25}, each, certify=True) for each in (None, net))
    assert plain.metrics["certified_accuracy"] == other.metrics["certified_accuracy"] > 0


def test_a_cross_check_with_nothing_left_to_try_is_still_listed():
    record = audited({"beta": 1e-4}, certify=True, cross_check=["square", "white_box"])
    assert record.details["broken_by"] == {"attack": 0, "white_box": 0, "square": 0}


@pytest.mark.usefixtures("hasty_student")
@pytest.mark.parametrize(
    ("as_function", "tried"),
    [(False, ["white_box", "scatter"]), (True, ["scatter", "student", "corner", "square"])],
)
@pytest.mark.usefixtures("brief_attacks")
def test_a_glance_falls_back_on_black_box_attacks_only_without_gradients(as_function, tried):
    victim = toy_victim(samples=8)
    if as_function:
        net = victim.top.model
        victim = replace(victim, top=Top(lambda rows: net(torch.as_tensor(rows)).numpy()))
    assert list(worst_case(attacker(victim, evasion.Square()), GLANCE).broken_by) == tried


def test_an_unknown_cross_check_is_refused():
    with pytest.raises(UserError, match="Did you mean 'square'"):
        audited({}, cross_check=["sqare"])


def test_a_class_s_interval_holds_its_asr_when_samples_come_again():
    given = {"pool": 6, "resample": True, "rounds": 25, "measure_arms": False}
    classes = audited({"beta": 0.6, "queries": 110}, **given).tables["classes"].dropna()
    assert classes["asr"].between(0.01, 0.99).any()
    assert classes["asr"].between(classes["asr_low"], classes["asr_high"]).all()
