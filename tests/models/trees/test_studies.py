"""Trees as the subject of the studies: from Python and the command, fixed, exported and loaded."""

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from tests.models.trees.test_libraries import NUMBERS, forests, lgb, table, xgb
from vfl_repro import Threat, UserError, audit, audit_federation, audit_inference, load_model
from vfl_repro.evasion import CertifiedTraining, RobustLeaves

QUICK = {"betas": [], "pool": 40, "examples": 0, "fixes": False}
BRIEF = ["rounds=1", "threat.queries=22", "threat.corrupt=1", "plots=false", "bracket=0"]
ANY = Threat(reach="any", corrupt=1, queries=22, trusted=["bank"])


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def parties(frame):
    return {"bank": frame[["debt", "net income", "city"]], "shop": frame[["age", "plan"]]}


@pytest.fixture(scope="module")
def given():
    frame, labels = table()
    shares = parties(frame)
    return {
        **{"bottoms": None, "top": xgb(n_estimators=12).fit(frame, labels)},
        **{"features": shares, "training_features": shares},
        **{"labels": labels, "training_labels": labels},
    }


@pytest.fixture(scope="module")
def csv(tmp_path_factory):
    """The overrides that name the table, in a folder of its own."""
    folder = tmp_path_factory.mktemp("table")
    frame, labels = table()
    frame.assign(y=labels.map({0: "no", 1: "yes"})).to_csv(folder / "t.csv", index=False)
    columns = "dataset.columns={bank:[debt,net income,city],shop:[age,plan]}"
    return ["dataset=table", f"dataset.path='{folder}/t.csv'", "dataset.label=y", columns]


def test_an_audit_is_exact_and_tests_only_what_has_a_meaning(given):
    record = audit_federation(**given, threat={"queries": 8}, **QUICK | {"examples": 1})
    frame, labels = table()
    assert record.metrics["clean_accuracy"] == (given["top"].predict(frame) == labels).mean()
    assert record.metrics["certified_accuracy"] == record.metrics["robust_accuracy"] < 0.5
    findings = record.tables["findings"].set_index("id")
    assert findings["status"]["labels"] == "broken"
    assert "share each node" in findings["assumption"]["labels"]
    assert findings["low"]["labels"] > findings["baseline"]["labels"]
    for check in ("features", "gradients"):
        assert findings["status"][check] == "not tested"
        assert "ensemble of trees" in findings["note"][check]
    examples = record.tables["examples"]
    assert set(examples["column"]) <= set(frame.columns)
    assert set(examples["after"][examples["column"] == "city"]) <= {*frame["city"], "(empty)"}


def test_nodes_that_say_nothing_of_the_labels_are_no_leak():
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(1500, 2))
    model = lgb(n_estimators=2).fit(rows, rows[:, 0] > 0)
    shares = [rows[:, :1], rows[:, 1:]]
    other = generator.integers(2, size=1500)
    checks = {"checks": ["labels"], "training_features": shares, **QUICK}
    told = (rows[:, 0] > 0).astype(int)
    quiet = audit_federation(None, model, shares, other, training_labels=other, **checks)
    loud = audit_federation(None, model, shares, told, training_labels=told, **checks)
    assert quiet.metrics["leak_auc"] < 0.55
    cells = loud.tables["exposure"].query("threat == 'labels'").set_index("who")
    assert cells["status"].tolist() == [
        "not broken",
        "broken",
    ]  # the first knows already
    assert cells["value"].min() > 0.98
    assert cells["baseline"]["client 2"] < 0.55


def test_several_classes_leak_and_are_fixed():
    frame, labels = table(classes=3)
    model = forests.RandomForestClassifier(5, max_depth=4, random_state=0)
    shares = {"bank": frame[NUMBERS[:2]], "shop": frame[["age"]]}
    given = (None, model.fit(frame[NUMBERS], labels), shares, labels)
    training = {"training_features": shares, "training_labels": labels}
    leaks = audit_federation(*given, **training, checks=["labels"], **QUICK).tables["exposure"]
    cell = leaks.set_index(["who", "threat"]).loc["shop", "labels"]
    assert (cell["metric"], cell["status"]) == ("leak_accuracy", "broken")
    settings = {"threat": ANY, "rounds": 1, "certify": True, "bracket": 0, **training}
    before = audit(*given, **settings).metrics
    after = audit(*given, **settings, defense=RobustLeaves(steps=20)).metrics
    assert after["certified_accuracy"] > before["certified_accuracy"]


def test_studies_and_defences_of_networks_refuse_trees(given):
    with pytest.raises(UserError, match="ensemble of trees"):
        audit_inference(None, given["top"], given["features"], given["labels"])
    with pytest.raises(UserError, match="robust_leaves"):
        audit(**given, defense=CertifiedTraining(), threat=ANY, rounds=1)


def test_the_fix_raises_the_exact_robust_accuracy_and_is_exported(given, tmp_path):
    before = audit(**given, threat=ANY, rounds=1, certify=True, bracket=0).metrics
    fix = RobustLeaves(steps=40, learning_rate=0.005)
    after = audit(
        **given, threat=ANY, rounds=1, certify=True, bracket=0, defense=fix, export=tmp_path
    ).metrics
    assert after["certified_accuracy"] > before["certified_accuracy"] + 0.03
    frame, labels = table()
    predicted = load_model(tmp_path).predict(frame.astype({"city": object}))
    assert (predicted == labels.astype(str)).mean() == pytest.approx(after["clean_accuracy"])
    again = audit(**given | {"top": tmp_path}, threat=ANY, rounds=1, certify=True, bracket=0)
    assert again.metrics["certified_accuracy"] == after["certified_accuracy"]


def test_the_audit_tries_the_fix(given, monkeypatch):
    monkeypatch.setattr("vfl_repro.evasion.defenses.leaves.DRAWS", 1)
    threat = {"queries": 8, "trusted": ["bank"]}
    record = audit_federation(**given, threat=threat, checks=["evasion"], **QUICK | {"fixes": True})
    tried = record.tables["fixes"].dropna(subset="gain")
    assert set(tried["fix"].str.split().str[0]) == {"defense=robust_leaves"}


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.predict_proba])
def test_trees_behind_bottoms_are_proved(wrap, tmp_path):
    frame, labels = table(missing=False)
    torch.manual_seed(0)
    network = nn.Module()
    network.bottoms = nn.ModuleList([nn.Linear(1, 2), nn.Linear(1, 2)])
    shares = [torch.tensor(frame[[name]].to_numpy(np.float32)) for name in NUMBERS[:2]]
    with torch.no_grad():
        joined = torch.cat([network.bottoms[0](shares[0]), network.bottoms[1](shares[1])], dim=1)
    model = forests.HistGradientBoostingClassifier(max_iter=5).fit(joined.numpy(), labels)
    threat = Threat(beta=0.02, corrupt=1, queries=22)
    settings = {"rounds": 1, "certify": True, "bracket": 0, "pool": 60, "export": tmp_path}
    found = audit(network.bottoms, wrap(model), shares, labels, threat=threat, **settings).metrics
    assert 0.3 < found["certified_accuracy"] == found["robust_accuracy"]
    assert (load_model(tmp_path, network).predict(shares).numpy() == model.predict(joined)).all()


def test_the_command_trains_exports_and_loads_trees(run, csv, tmp_path):
    common = [*csv, *BRIEF, "certify=true", "threat.reach=any", "threat.trusted=[bank]"]
    trained = run(*common, "model=trees", "model.trees=20", "export=true", folder=tmp_path).metrics
    assert trained["clean_accuracy"] > 0.7
    assert 0 < trained["certified_accuracy"] == trained["robust_accuracy"]
    frame, labels = table()
    assert ((load_model(tmp_path).predict(frame) == "yes") == labels).mean() > 0.8
    loaded = run(*common, "model=own", f"model.weights='{tmp_path}'").metrics
    assert loaded["certified_accuracy"] == trained["certified_accuracy"]
    for study in ("inference", "leakage", "backdoor"):
        with pytest.raises(UserError, match="ensemble of trees"):
            run(f"study={study}", *csv, "model=trees")


@pytest.mark.parametrize("library", [xgb, lgb])
def test_the_command_gives_a_users_file_the_cells_as_they_are(run, csv, tmp_path, library):
    frame, labels = table()
    model = library().fit(frame, labels)
    getattr(model, "booster_", model).save_model(tmp_path / "model.json")
    weights = f"model.weights='{tmp_path}/model.json'"
    run(*csv, *BRIEF, "pool=4", "model=trees", weights, "export=true", folder=tmp_path / "run")
    cells = pd.read_csv(csv[1].split("'")[1])
    assert ((load_model(tmp_path / "run").predict(cells) == "yes") == model.predict(frame)).all()
