"""Exact answers for XGBoost on Credit: what flips, how fast, and whether XGBoost itself agrees."""

import json
from pathlib import Path

import numpy as np
import xgboost

from benchmarks.common import Row, overrides, timed
from vfl_repro.data.types import Split
from vfl_repro.evasion import Server, Square, Threat
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.deliverables import Witness, Witnesses
from vfl_repro.evasion.exact.room import rows_reaching
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.victim import Victim, victim_of
from vfl_repro.federation.own.subject import Samples
from vfl_repro.models.trees.subject import own_subject
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

TRAINING_ROWS = 12_000
TEST_ROWS = 1200
QUERIES = 300
TREES = 100
PARTIES = {
    "profile": slice(5),
    "repayment": slice(5, 11),
    "bills": slice(11, 17),
    "payments": slice(17, None),
}
COALITIONS = (["profile"], ["repayment"], ["bills"], ["payments"], ["profile", "payments"])
REACHES = ("any", "features", "bounded")
BETA = 0.01


def run() -> list[Row]:
    config, choices = compose(overrides("dataset=credit"))
    data = Job(config, Path(), choices).subject().data
    training = _samples(data.train, TRAINING_ROWS)
    model = xgboost.XGBClassifier(n_estimators=TREES, max_depth=5, learning_rate=0.1, n_jobs=1)
    model.fit(np.hstack(list(training.features.values())), training.labels)
    test = _samples(data.test, TEST_ROWS)
    subject = own_subject(None, model, test=test, training=training, outputs=None, device="cpu")
    victim = victim_of(subject.frozen("test"), subject.clients)
    return [_measure(model, victim, reach, names) for reach in REACHES for names in COALITIONS]


def _samples(split: Split, count: int) -> Samples:
    rows = np.random.default_rng(0).permutation(len(split))[:count]
    table = np.hstack([share[rows].reshape(len(rows), -1) for share in split.features])
    return Samples({name: table[:, own] for name, own in PARTIES.items()}, split.labels[rows])


def _measure(model: xgboost.XGBClassifier, victim: Victim, reach: str, names: list[str]) -> Row:
    trusted = [name for name in PARTIES if name not in names]
    threat = Threat(
        reach=reach, range="value", beta=BETA, corrupt=len(names), trusted=trusted, queries=QUERIES
    )
    attacker = Attacker(victim, Server(), Square(), threat, RoundSettings(store=False))
    right = np.flatnonzero(attacker.attackable)
    witnesses = Witnesses()
    answers = Certifier(attacker).answers(threat)
    _, seconds = timed(lambda: answers.solve(0, right, witnesses))
    classes = replayed(model, victim, list(witnesses.found.values()))
    by_square = attacker.outcomes(0, right).success
    return {
        "reach": reach,
        "parties": " + ".join(names),
        "rows": len(right),
        "flipped": answers.broken.sum(),
        "proved": answers.proved.sum(),
        "undecided": len(right) - answers.broken.sum() - answers.proved.sum(),
        "replayed": (classes != victim.labels[list(witnesses.found)]).sum(),
        "flipped_by_square": by_square.sum(),
        "proofs_broken": (by_square & answers.proved[0, right]).sum(),
        "ms_per_row": round(1000 * seconds / len(right), 2),
    }


def replayed(model: xgboost.XGBClassifier, victim: Victim, found: list[Witness]) -> np.ndarray:
    """XGBoost's own class for each witness. The parties hold the model's columns in its order."""
    if not found:
        return np.zeros(0, np.int64)
    rows = np.array([witness.embedding.numpy() for witness in found])
    if found[0].leaves is None:
        return model.predict(rows)
    columns = victim.columns(found[0].members).numpy()
    leaves = np.array([witness.leaves for witness in found])
    distinct, places = np.unique(leaves, return_inverse=True)
    answers = rows_reaching(victim.trees.ensemble, distinct, rows[0], missing=True)[:, columns]
    widened = np.hstack([rows, answers[places].reshape(len(rows), -1)])
    return _with_forced_answers(model, columns.tolist()).predict(widened)


def _with_forced_answers(model: xgboost.XGBClassifier, columns: list[int]) -> xgboost.XGBClassifier:
    """The same model, but that each tree reads these columns from a copy of its own."""
    stored = json.loads(model.get_booster().save_raw("json"))
    learner = stored["learner"]
    trees = learner["gradient_booster"]["model"]["trees"]
    width = model.n_features_in_ + len(trees) * len(columns)
    for number, tree in enumerate(trees):
        first = model.n_features_in_ + number * len(columns)
        copies = {column: first + place for place, column in enumerate(columns)}
        tree["split_indices"] = [copies.get(column, column) for column in tree["split_indices"]]
        tree["tree_param"]["num_feature"] = str(width)
    learner["learner_model_param"]["num_feature"] = str(width)
    forced = xgboost.XGBClassifier(n_jobs=1)
    forced.load_model(bytearray(json.dumps(stored), "utf-8"))
    return forced
