"""Users' own ensembles through the public calls, with every flip replayed."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from torch import nn

from vfl_repro import Threat, UserError, audit, audit_federation, replay
from vfl_repro.analysis.report import run_report
from vfl_repro.support.tensor_files import load_tensors

PARTIES = {"bank": ["debt", "income"], "shop": ["town", "visits"]}
TOWNS = ["north", "south", "east"]


@cache
def table(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "visits": rng.integers(6, size=count).astype(float),
            "income": rng.normal(size=count),
            "town": pd.Categorical.from_codes(rng.integers(3, size=count), TOWNS),
            "debt": rng.normal(size=count),
        }
    )
    score = 2 * frame["income"] - frame["debt"] + 0.3 * frame["visits"] - (frame["town"] == "south")
    frame.loc[rng.random(count) < 0.15, "visits"] = np.nan
    return frame, np.digitize(score + rng.normal(0, 0.5, count), [-1, 2])


@cache
def fitted(library):
    if library == "xgboost":
        kind = pytest.importorskip(library).XGBClassifier
        model = kind(n_estimators=6, max_depth=3, enable_categorical=True, n_jobs=1)
    else:
        kind = pytest.importorskip(library).LGBMClassifier
        model = kind(n_estimators=6, num_leaves=8, min_data_per_group=5, n_jobs=1, verbose=-1)
    return model.fit(*table(400, 0))


def shares(frame):
    return {party: frame[columns] for party, columns in PARTIES.items()}


def attacked(model, reach, evidence, bottoms=None, prepare=shares):
    frame, labels = table(30, 1)
    return audit(
        bottoms,
        model,
        prepare(frame),
        labels,
        training_features=prepare(table(400, 0)[0]),
        threat=Threat(reach=reach, corrupt=1, trusted=[1], queries=22),
        rounds=1,
        batch_size=2,
        evidence=evidence,
    )


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_edits_flip_just_what_the_library_flips_on_every_possible_row(library, tmp_path):
    model = fitted(library)
    record = attacked(model, "features", tmp_path)
    frame, labels = table(30, 1)
    stands = model.predict(frame) == labels
    for town in [*TOWNS, None]:
        for visits in [*range(6), np.nan]:
            edited = frame.assign(town=pd.Categorical([town] * 30, TOWNS), visits=float(visits))
            stands &= model.predict(edited) == labels
    assert 0 < stands.mean() < record.metrics["pool_accuracy"]
    assert ((record.tables["samples"]["outcome"] == "proved") == stands).all()
    assert record.metrics["robust_accuracy"] == stands.mean()
    assert replay(tmp_path, None, model)["flipped"].all()


def test_answers_are_replayed_only_on_the_trees_that_they_fit(tmp_path):
    record = attacked(fitted("xgboost"), "any", tmp_path)
    assert record.metrics["robust_accuracy"] == record.metrics["certified_accuracy"] > 0
    broken = (record.tables["samples"]["outcome"] == "broken").sum()
    assert load_tensors(tmp_path, "evidence")[0]["leaves"].shape == (broken, 18)
    assert replay(tmp_path, None, fitted("xgboost"))["flipped"].sum() == broken > 0
    assert "The exact worst case" in run_report(record)
    with pytest.raises(UserError, match="other trees"):
        replay(tmp_path, None, fitted("lightgbm"))


@pytest.mark.parametrize("bottoms", [None, [nn.Identity(), nn.Identity()]], ids=["none", "plain"])
def test_a_forest_s_ties_leave_nothing_undecided(bottoms, tmp_path):
    def as_arrays(frame):
        numbers = frame.assign(town=frame["town"].cat.codes).fillna(0)
        return [share.to_numpy(np.float32) for share in shares(numbers).values()]

    frame, labels = table(400, 0)
    forest = RandomForestClassifier(6, random_state=0).fit(np.hstack(as_arrays(frame)), labels)
    record = attacked(forest, "any", tmp_path, bottoms, as_arrays)
    assert record.metrics["robust_accuracy"] == record.metrics["certified_accuracy"]
    assert record.metrics["exact_asr"] > 0
    assert replay(tmp_path, bottoms, forest)["flipped"].all()


def test_an_audit_of_trees_leaves_nothing_undecided_and_its_examples_are_real():
    model = fitted("xgboost")
    frame, labels = table(30, 1)
    given = {"training_features": shares(table(400, 0)[0]), "training_labels": table(400, 0)[1]}
    settings = {"checks": ["evasion"], "fixes": False, "betas": [], "examples": 4}
    record = audit_federation(None, model, shares(frame), labels, **given, **settings)
    assert record.metrics["robust_accuracy"] == record.metrics["certified_accuracy"] is not None
    examples = record.tables["examples"].groupby("example")
    assert len(examples) == 4
    for _, edits in examples:
        row = frame.iloc[edits["sample"].iloc[:1]].copy()
        for edit in edits.itertuples():
            row.loc[:, edit.column] = np.nan if edit.after == "(empty)" else edit.after
        assert str(model.predict(row)[0]) == edits["flipped_to"].iloc[0] != edits["truth"].iloc[0]
