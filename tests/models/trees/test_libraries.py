"""Each library's ensembles are read as that library runs them, or refused."""

import json
import pickle
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn import ensemble as forests
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from vfl_repro.errors import UserError
from vfl_repro.federation.own.subject import Samples
from vfl_repro.models.trees import libraries
from vfl_repro.models.trees.subject import own_subject

ROWS = 240
NUMBERS = ["net income", "debt", "age"]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def table(classes=2, missing=True):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "net income": generator.normal(size=ROWS),
            "city": pd.Categorical(generator.choice(["Oslo", "Bern", "Rome", "Graz"], ROWS)),
            "debt": generator.integers(-3, 4, ROWS) / 10,
            "plan": pd.Categorical(generator.choice([10, 3, 7], ROWS)),
            "age": generator.integers(18, 70, ROWS),
        }
    )
    score = frame["net income"] + 2 * (frame.city == "Rome") + 5 * frame.debt - (frame.plan == 7)
    if missing:
        frame.loc[::7, "net income"] = np.nan
        frame.loc[::11, "city"] = np.nan
        score[::11] += 2
    return frame, pd.qcut(score, classes, labels=False)


def shared(frame):
    """In another order than the model's."""
    names = list(frame.columns)[::-1]
    return {"shop": frame[names[:2]], "bank": frame[names[2:]]}


def frozen(model, features, labels):
    test = Samples(features, labels)
    return own_subject(None, model, test=test, outputs=None, device="cpu").frozen()


def probabilities(found):
    scores = found.top(np.hstack(found.test.features))
    if found.outputs == "probabilities":
        return scores
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


def xgb(**settings):
    usual = {"n_estimators": 6, "max_depth": 3, "enable_categorical": True, "n_jobs": 1}
    return xgboost.XGBClassifier(**usual | settings)


def lgb(**settings):
    usual = {"n_estimators": 6, "num_leaves": 6, "min_data_per_group": 5, "cat_smooth": 1}
    return lightgbm.LGBMClassifier(**usual | settings, verbose=-1, n_jobs=1)


WITH_CATEGORIES = {
    "xgboost": xgb,
    "xgboost dart": lambda: xgb(booster="dart", rate_drop=0.5),
    "xgboost forest": lambda: xgb(num_parallel_tree=2, subsample=0.7, gamma=2),
    "lightgbm": lgb,
    "lightgbm forest": lambda: lgb(boosting_type="rf", subsample=0.7, subsample_freq=1),
    "lightgbm sigmoid": lambda: lgb(sigmoid=0.7),
    "binned": lambda: forests.HistGradientBoostingClassifier(max_iter=6, min_samples_leaf=5),
}
ON_NUMBERS = {
    "forest": lambda: forests.RandomForestClassifier(4, max_depth=4, random_state=0),
    "extra": lambda: forests.ExtraTreesClassifier(4, max_depth=4, random_state=0),
    "boosting": lambda: forests.GradientBoostingClassifier(n_estimators=4),
    "tree": lambda: DecisionTreeClassifier(max_depth=4),
    "xgboost pruned": lambda: xgb(tree_method="exact", gamma=3, enable_categorical=False),
    "xgboost sentinel": lambda: xgb(missing=0.0),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", WITH_CATEGORIES | ON_NUMBERS)
def test_an_object_gives_its_own_probabilities(kind, classes):
    frame, labels = table(classes, missing=kind != "boosting")
    frame = frame if kind in WITH_CATEGORIES else frame[NUMBERS]
    model = (WITH_CATEGORIES | ON_NUMBERS)[kind]().fit(frame, labels)
    found = frozen(model, shared(frame), labels)
    assert np.allclose(probabilities(found), model.predict_proba(frame), atol=1e-5)
    assert found.top.doubt is None
    assert found.top.takes_missing == (kind != "boosting")
    assert found.top.ensemble.categorical.any() == (kind in WITH_CATEGORIES)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    frame, labels = table()
    models = {"model.json": xgb().fit(frame, labels), "model.txt": lgb().fit(frame, labels)}
    models["model.json"].save_model(folder / "model.json")
    models["model.txt"].booster_.save_model(folder / "model.txt")
    return folder, {name: model.predict_proba(frame) for name, model in models.items()}


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("name", ["model.json", "model.txt"])
def test_a_file_reads_plain_text_cells_with_or_without_its_library(
    files, name, installed, monkeypatch, tmp_path
):
    monkeypatch.setattr(libraries, "find_spec", lambda _: installed)
    folder, expected = files
    path = tmp_path / name
    path.write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    frame, labels = table()
    found = frozen(path, shared(frame.astype({"city": object, "plan": int})), labels)
    assert np.allclose(probabilities(found), expected[name], atol=1e-5)
    assert found.top.doubt is None
    assert any("not installed" in note for note in found.notes) != installed


def test_a_booster_uses_all_trees_and_a_classifier_those_up_to_its_best_round(tmp_path):
    frame, labels = table()
    model = xgb(n_estimators=30, early_stopping_rounds=2, learning_rate=1.0)
    model.fit(frame[:150], labels[:150], eval_set=[(frame[150:], labels[150:])], verbose=False)
    model.save_model(tmp_path / "model.json")
    for given in (model, tmp_path / "model.json"):
        found = frozen(given, shared(frame), labels)
        assert np.allclose(probabilities(found), model.predict_proba(frame), atol=1e-5)
    everything = frozen(model.get_booster(), shared(frame), labels).top.ensemble
    assert len(everything.roots) == model.best_iteration + 3


def test_rows_are_matched_by_index_and_classes_by_name():
    frame, labels = table()
    frame.index = labels.index = frame.index + 1000
    names = labels.map({0: "repaid", 1: "default"})
    model = lgb().fit(frame, names)
    features = shared(frame)
    features["shop"] = features["shop"][::-1].assign(unused=1)
    found = frozen(model, features, names)
    assert np.allclose(probabilities(found), model.predict_proba(frame))
    assert found.class_names == ["default", "repaid"]
    assert (found.test.labels == 1 - labels).all()


def test_dummies_are_made_from_the_column_that_they_flag():
    frame, labels = table()
    frame = frame.drop(columns="plan")
    dummies = pd.get_dummies(frame, drop_first=True)
    model = xgb().fit(dummies, labels)
    found = frozen(model, shared(frame), labels)
    assert np.allclose(probabilities(found), model.predict_proba(dummies), atol=1e-5)


def test_categories_beyond_ascii_keep_their_codes():
    frame, labels = table()
    frame["city"] = frame["city"].cat.rename_categories({"Bern": "Zürich"})
    for model in (xgb().fit(frame, labels), lgb().fit(frame, labels)):
        found = frozen(model, shared(frame), labels)
        assert np.allclose(probabilities(found), model.predict_proba(frame), atol=1e-5)


def test_what_a_sparse_matrix_leaves_out_is_missing_for_xgboost_alone():
    frame, labels = table(missing=False)
    rows = sparse.csr_matrix(frame[NUMBERS].to_numpy())
    for model in (xgb().fit(rows, labels), lgb().fit(rows, labels)):
        found = frozen(model, [rows[:, :2], rows[:, 2:]], labels)
        assert np.allclose(probabilities(found), model.predict_proba(rows), atol=1e-5)


def test_a_float64_cell_stays_on_its_side_of_a_split():
    frame = pd.DataFrame({"time": 1.7e9 + np.arange(ROWS), "zero": 0.0})
    labels = (np.arange(ROWS) > 100).astype(int)
    model = lgb(num_leaves=2, min_data_in_bin=1).fit(frame, labels)
    found = frozen(model, {"a": frame[["time"]], "b": frame[["zero"]]}, labels)
    assert (probabilities(found).argmax(1) == labels).all()

    close = labels * (np.arange(ROWS) < 130)
    model = lgb(min_data_in_bin=1).fit(frame, close)
    with pytest.raises(UserError, match="closer than float32"):
        frozen(model, {"a": frame[["time"]], "b": frame[["zero"]]}, close)
    assert "float32" in frozen(model, [frame[:2] - 1000], close[:2]).top.doubt


def test_a_reading_that_differs_only_at_its_splits_is_doubted():
    frame, labels = table()
    rows = frame[NUMBERS].to_numpy(np.float32)
    reading = libraries.read_object(lgb().fit(rows, labels))
    shifted = replace(reading.ensemble, threshold=np.nextafter(reading.ensemble.threshold, 100))
    assert (
        "at their splits" in replace(reading, ensemble=shifted).top(rows, np.arange(3), True).doubt
    )


class Cautious(forests.HistGradientBoostingClassifier):
    def predict(self, rows):
        return (self.predict_proba(rows)[:, 1] > 0.3).astype(int)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (xgboost.XGBRegressor(n_estimators=2), "no classifier"),
        (lgb(zero_as_missing=True), "zero_as_missing"),
        (lgb(linear_tree=True), "linear_tree"),
        (make_pipeline(xgb()), "Of a pipeline"),
        (Cautious(max_iter=5), "another class than its trees"),
    ],
)
def test_what_cannot_be_read_as_it_runs_is_refused(model, message):
    frame, labels = table()
    with pytest.raises(UserError, match=message):
        frozen(model.fit(frame[NUMBERS], labels), shared(frame), labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: {"a": f.rename(columns={"debt": "debts"})}, "'debt'.*debts"),
        (lambda f: {"a": f, "b": f[["age"]]}, "Give it to one party"),
        (lambda f: {"a": f, "b": f[[]].assign(other=1)}, "holds none"),
        (lambda f: {"a": f.assign(debt="high")}, "does not hold numbers"),
        (lambda f: {"a": f.assign(city="ROME")}, "Spell them as in training"),
        (lambda f: {"a": f[NUMBERS].to_numpy()}, "matched by position"),
        (lambda f: f, "each party's columns"),
    ],
)
def test_tables_that_do_not_fit_are_refused(files, change, message):
    frame, labels = table()
    with pytest.raises(UserError, match=message):
        frozen(files[0] / "model.json", change(frame), labels)


def test_damaged_files_and_pickles_are_refused(files, tmp_path):
    text = (files[0] / "model.txt").read_text()
    document = json.loads((files[0] / "model.json").read_text())
    document["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 0
    contents = [
        text[: len(text) // 4].encode(),
        text.replace("left_child=", "left_child=9", 1).encode(),
        json.dumps(document).encode(),
        json.dumps(document).encode()[:-99],
        pickle.dumps(DecisionTreeClassifier()),
        b"",
    ]
    for content in contents:
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(UserError, match=r"Save it"):
            libraries.read_file(tmp_path / "model")
