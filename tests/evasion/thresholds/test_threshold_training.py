"""The defences train for the decision, and a command's export keeps it."""

import numpy as np
import pandas as pd
import pytest
import torch

from vfl_repro import load_model
from vfl_repro.backdoor.poisoning import Twins
from vfl_repro.backdoor.run import Backdoor
from vfl_repro.backdoor.settings import Threat as Poisoning
from vfl_repro.data import Table
from vfl_repro.evasion import AdversarialTraining, BoundedVote, CertifiedTraining, Threat
from vfl_repro.evasion.defenses.harden import hardened
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import CPU, Subject
from vfl_repro.models import SmallModel
from vfl_repro.studies.configs import compose
from vfl_repro.studies.runner import run_job

THRESHOLD = 0.15


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """No row is likelier to be late than not, so only a threshold catches any."""
    rng = np.random.default_rng(0)
    is_risky = rng.random(1200) < 0.4
    frame = pd.DataFrame(is_risky[:, None] + 0.2 * rng.normal(size=(1200, 3)), columns=[*"abc"])
    frame["paid"] = np.where(rng.random(1200) < 0.02 + 0.3 * is_risky, "late", "yes")
    path = tmp_path_factory.mktemp("loans") / "loans.csv"
    frame.to_csv(path, index=False)
    return path


def subject_of(table, threshold):
    data = Table(path=str(table), label="paid", clients=3).load()
    subject = Subject(SmallModel(width=4, epochs=12, learning_rate=0.02), data, CPU)
    subject.decide(None, threshold)
    return subject


@pytest.mark.parametrize("kind", [BoundedVote, CertifiedTraining, AdversarialTraining])
def test_a_hardened_model_keeps_the_rare_class(kind, table):
    subject = subject_of(table, THRESHOLD)
    defense = kind(learning_rate=0.03).against(Threat(reach="any", corrupt=1), subject.names)
    victim = hardened(subject, defense)
    with torch.no_grad():
        flagged = (victim.top(victim.embeddings).argmax(1) == subject.positive).numpy()
    is_late = victim.labels == subject.positive
    assert flagged[is_late].mean() > 0.75
    assert flagged[~is_late].mean() < 0.45


def test_a_backdoor_is_judged_at_the_threshold(table):
    subject = subject_of(table, THRESHOLD)
    twins = Twins(subject, TrainingDefense(), 0)
    model = Backdoor(twins, None, Poisoning(0, target=0, seed=0)).deployed(twins.honest)
    with torch.no_grad():
        flagged = model.top(model.test.embeddings).softmax(1)[:, subject.positive] >= THRESHOLD
    assert flagged.any()
    assert torch.equal(model.answers(model.test) == subject.positive, flagged)


def test_an_exported_vote_decides_and_is_proved_at_its_own_threshold(table, tmp_path):
    def run(name, settings):
        overrides = (
            f"dataset=table dataset.path={table} dataset.label=paid dataset.clients=3 rounds=1 "
            "attack=square threat.reach=any threat.corrupt=1 threat.queries=10 certify=true "
            f"measure_arms=false logger=none plots=false {settings}"
        ).split()
        config, choices = compose(overrides)
        return run_job(config, tmp_path / name, choices, overrides)

    export = tmp_path / "export"
    vote = (
        "defense=bounded_vote defense.width=8 defense.learning_rate=0.03 defense.clean=0.3 "
        "model.width=4 model.epochs=12"
    )
    first = run("first", f"{vote} positive=late threshold={THRESHOLD} export={export}")
    again = run("again", f"model=own model.weights={export}")
    assert again.details["decision"] == {"positive": "late", "threshold": THRESHOLD}
    assert again.metrics["recall"] == first.metrics["recall"] > 0.75
    assert again.metrics["certified_accuracy"] == first.metrics["certified_accuracy"] > 0

    frame = pd.read_csv(table)
    assert 0.3 < (load_model(export).predict(frame) == "late").mean() < 0.5
