"""Exact answers at a threshold equal an enumeration with the library's own `predict_proba`."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

from vfl_repro import UserError, audit, load_model, replay
from vfl_repro.evasion import RobustLeaves, Square, Threat

COLUMNS = {"bank": ["a", "b"], "shop": ["c", "d"]}
GRID = pd.DataFrame(product(range(3), repeat=4), columns=list("abcd"), dtype=float)
SHORT = {"rounds": 1, "attack": Square(), "bracket": 0, "certify": True}


def shares(frame):
    return {party: frame[columns] for party, columns in COLUMNS.items()}


@cache
def fitted(kind):
    rng = np.random.default_rng(0)
    rows = GRID.sample(300, replace=True, random_state=0)
    labels = (rows @ [1.2, 0.8, 0.5, 0.4] + 0.6 * rng.normal(size=300) > 3.6).astype(int)
    if kind == "forest":  # whose whole votes meet a threshold exactly
        model = RandomForestClassifier(5, bootstrap=True, max_samples=25, random_state=0)
    else:
        model = GradientBoostingClassifier(n_estimators=12, learning_rate=0.4, random_state=0)
    return model.fit(rows, labels)


@pytest.mark.parametrize(
    ("kind", "positive", "threshold"), [("forest", 1, 0.2), ("boosted", 0, 0.7)]
)
def test_edits_are_solved_exactly(kind, positive, threshold, tmp_path):
    model = fitted(kind)
    flagged = model.predict_proba(GRID)[:, positive] >= threshold
    labels = np.where(flagged, positive, 1 - positive)
    values = [0.0, 1.0, 2.0, *([np.nan] if kind == "forest" else [])]
    edited = pd.concat([GRID.assign(c=c, d=d) for c, d in product(values, repeat=2)])
    after = model.predict_proba(edited)[:, positive].reshape(-1, len(GRID)) >= threshold
    stays = (after == flagged).all(0)
    settings = SHORT | {"training_features": shares(GRID), "positive": positive}
    threat = Threat(reach="features", corrupt=1, trusted=["bank"], queries=10)
    record = audit(
        *(None, model, shares(GRID), labels),
        threat=threat,
        threshold=threshold,
        export=tmp_path,
        evidence=tmp_path,
        **settings,
    )
    assert record.metrics["clean_accuracy"] == 1
    expected = np.where(stays, "proved", "broken")
    assert record.tables["samples"]["outcome"].tolist() == expected.tolist()
    assert replay(tmp_path, None, model)["flipped"].all()
    assert load_model(tmp_path).predict(shares(GRID)).tolist() == list(map(str, labels))

    # Free answers to the splits can do all that edits can. The export knows its threshold.
    threat = Threat(reach="any", corrupt=1, trusted=["bank"], queries=10)
    free = audit(None, tmp_path, shares(GRID), labels, threat=threat, evidence=tmp_path, **settings)
    assert free.metrics["clean_accuracy"] == 1
    assert (free.tables["samples"]["outcome"][~stays] != "proved").all()
    assert replay(tmp_path, None, model)["flipped"].all()


def test_new_leaves_keep_a_forests_decisions_at_its_threshold():
    model = fitted("forest")
    labels = (model.predict_proba(GRID)[:, 1] >= 0.15).astype(int)
    record = audit(
        *(None, model, shares(GRID), labels),
        training_features=shares(GRID),
        training_labels=labels,
        threat=Threat(reach="any", corrupt=1, trusted=["bank"], queries=10),
        defense=RobustLeaves(steps=5, learning_rate=1e-4),
        positive=1,
        threshold=0.15,
        **SHORT,
    )
    assert record.metrics["clean_accuracy"] == 1


def test_trees_of_three_classes_take_no_threshold():
    labels = GRID["a"].astype(int)
    model = RandomForestClassifier(2, random_state=0).fit(GRID, labels)
    with pytest.raises(UserError, match="two classes"):
        audit(None, model, shares(GRID), labels, positive=1, threshold=0.2)


def test_a_fixed_column_stays_in_exact_answers():
    model = fitted("boosted")
    flagged = model.predict_proba(GRID)[:, 1] >= 0.2
    stays = pd.Series(flagged).groupby([GRID["a"], GRID["b"], GRID["c"]]).transform("nunique") == 1
    record = audit(
        *(None, model, shares(GRID), flagged.astype(int)),
        training_features=shares(GRID),
        threat=Threat(reach="features", corrupt=1, trusted=["bank"], fixed=["c"], queries=10),
        positive=1,
        threshold=0.2,
        **SHORT,
    )
    expected = np.where(stays, "proved", "broken")
    assert record.tables["samples"]["outcome"].tolist() == expected.tolist()
