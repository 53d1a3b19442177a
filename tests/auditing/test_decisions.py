import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier

from tests import soak
from tests.auditing.federations import NAMES, QUICK, linear
from vfl_repro import audit_federation, read_record
from vfl_repro.analysis.statistics import auc_interval, exact_share
from vfl_repro.auditing.ranking import ranked
from vfl_repro.auditing.survey import MISS, look_sizes

FEW = {"queries": 16, "corrupt": 1}


def test_a_linear_top_gets_its_exact_worst_case():
    bottoms, top, features, labels = model = linear([1.0, 0.3, 0.2])
    threat = {"trusted": ["bank"], "queries": 16, "clip": True}
    record = audit_federation(*model, training_features=features, threat=threat, **QUICK, pool=300)
    signs, weights = labels * 2 - 1, {"shop": 0.3, "phone": 0.2}
    lead = signs * features["bank"].sum(1)
    for name, weight in weights.items():
        low, high = features[name].aminmax(dim=0)
        lead += weight * torch.where(signs > 0, low.sum(), -high.sum())
    assert record.details["threat"]["corrupt"] == 2
    assert record.metrics["robust_accuracy"] == pytest.approx((lead > 0).float().mean())
    assert record.metrics["certified_accuracy"] == record.metrics["robust_accuracy"]
    assert record.metrics["most_exposed"] == ["shop", "phone"]
    assert "bank" not in set(record.tables["exposure"]["who"])
    assert all(weight.requires_grad for weight in (top.weight, bottoms["bank"].weight))


def test_the_weak_partner_is_first_in_any_units_though_all_flip_everything():
    model = linear([2.0, 2.0, 4.0], units=[1.0, 100.0, 0.01])
    record = audit_federation(*model, threat=FEW, **QUICK)
    assert record.metrics["most_exposed"][0] == "phone"
    assert record.metrics["most_exposed_tied"] == []
    assert record.tables["findings"]["party"][0] == "phone"


def test_partners_that_are_alike_tie(tmp_path):
    record = audit_federation(*linear([1.0] * 3), threat=FEW, **QUICK, output_dir=tmp_path)
    assert set(record.metrics["most_exposed_tied"]) == set(NAMES[:3])
    assert ", in a tie" in (tmp_path / "report.html").read_text()


@given(st.integers(0, 2**32), st.floats(1, 4))
def test_a_party_that_needs_twice_as_much_is_never_tied(seed, gap):
    noise = np.random.default_rng(seed).normal(-6, 0.3, (3, 200))
    table = ranked({"far": noise[0] + gap, "first": noise[1] - 0.1, "near": noise[2]})
    assert table["party"].iloc[-1] == "far"
    assert table["tied"].tolist() == [True, True, False]


@soak.only
def test_a_top_that_hides_its_trees_gets_a_partial_audit(tmp_path, monkeypatch):
    monkeypatch.setattr("vfl_repro.evasion.student.ROWS", 2048)
    monkeypatch.setattr("vfl_repro.auditing.ranking.HALVINGS", 2)
    bottoms, _, features, labels = linear([1.0, 0.4], rows=120)
    joined = torch.cat(list(features.values()), dim=1)
    trees = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=5).fit(joined, labels)
    record = audit_federation(
        *(bottoms, lambda rows: trees.predict_proba(rows), features, labels),
        **{"training_features": features, "training_labels": labels, "output_dir": tmp_path},
        threat={"queries": 16, "trusted": ["bank"]},
        betas=[1e-6],
        examples=0,
        require={"certified_accuracy": ">=0", "leak_auc": "<=1", "robust_accuracy": ">=0"},
    )
    assert record.metrics["robust_accuracy"] < record.metrics["clean_accuracy"]
    assert [one["passed"] for one in record.details["gate"]] == [False, False, True]
    assert record.metrics["certified_accuracy"] is record.metrics["leak_r2"] is None
    cells = read_record(tmp_path).tables["exposure"].set_index("threat")["status"]
    assert cells["nudging by 0.0001%"] == "not broken"
    assert set(cells[["labels", "features", "gradients"]]) == {"not tested"}
    assert "proved safe" not in set(cells)
    assert "no bound for a top that is not a torch module" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("brief_attacks")
def test_attacks_that_give_up_are_no_sign_of_safety(monkeypatch):
    monkeypatch.setattr("vfl_repro.auditing.ranking.HALVINGS", 2)
    bottoms, _, features, labels = linear([1.0, 1.0], rows=60)

    def top(joined):
        return np.tile([0.9, 0.1], (len(joined), 1))

    require = {"robust_accuracy": ">=0.1"}
    record = audit_federation(bottoms, top, features, labels, threat=FEW, **QUICK, require=require)
    assert record.metrics["robust_accuracy"] is None
    assert record.metrics["passed"] is False
    assert set(record.tables["findings"]["status"]) == {"not tested"}
    assert "give up" in record.details["gate"][0]["text"]


def test_samples_go_where_the_answer_is_unclear():
    model = linear([1.0, 0.4], rows=2500)
    threat = {"trusted": ["bank"], "beta": 1e-5, "clip": True, **FEW}
    record = audit_federation(*model, training_features=model[2], threat=threat, **QUICK)
    findings = record.tables["findings"].set_index("id")
    assert findings["samples"]["any 1"] > findings["samples"]["bounded 1"] == 200
    assert findings["status"]["bounded 1"] == "proved safe"
    assert findings["flipped_high"]["any 1"] - findings["flipped_low"]["any 1"] <= 0.1


@pytest.mark.parametrize("truth", [0.02, 0.3, 0.5])
def test_intervals_hold_even_if_sampling_stops_at_the_first_one_that_misses(truth):
    sizes, rng = look_sizes(2000), np.random.default_rng(0)
    counts = rng.binomial(np.diff([0, *sizes]), truth, (2000, len(sizes))).cumsum(1)
    intervals = np.vectorize(exact_share)(counts, sizes, MISS / len(sizes))
    assert ((intervals[1] > truth) | (intervals[2] < truth)).any(1).mean() < MISS


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_the_exact_interval_is_scipys(counts):
    assert exact_share(*counts)[1:] == pytest.approx(stats.binomtest(*counts).proportion_ci())


def test_the_interval_of_an_auc_covers_it():
    rng, truth = np.random.default_rng(0), stats.norm.cdf(1 / np.sqrt(2))
    draws = [(rng.normal(1, 1, (30, 1)) > rng.normal(0, 1, 90)).mean() for _ in range(400)]
    intervals = np.array([auc_interval(auc, 30, 90) for auc in draws])
    assert 0.92 < ((intervals[:, 1] <= truth) & (truth <= intervals[:, 2])).mean() < 0.99
    assert auc_interval(1.0, 30, 90).low < 1
