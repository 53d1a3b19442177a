from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro import UserError
from vfl_repro.data import Digits
from vfl_repro.inference import (
    ClientView,
    Direction,
    Guess,
    InferenceDefense,
    IsotropicNoise,
    LabelAttack,
    MaxNorm,
    SummedModel,
)
from vfl_repro.inference.labels import leak
from vfl_repro.inference.labels.leak import score_guess
from vfl_repro.inference.run import default_attacks
from vfl_repro.inference.trial import Trial
from vfl_repro.models import SmallModel


def by_attack(record, column):
    return record.tables["attacks"].set_index("attack")[column]


def test_bare_gradients_give_away_labels_that_the_clients_features_do_not(measure):
    record = measure()
    metrics, aucs = record.metrics, by_attack(record, "auc")
    assert min(metrics["leak_auc"], metrics["leak_accuracy"], aucs["direction_across"]) > 0.97
    assert aucs["norm"] > 0.75
    assert max(metrics["leak_auc_baseline"], metrics["baseline_auc"]) < 0.57
    assert metrics["test_auc"] > 0.85
    assert metrics["epsilon"] is None
    assert record.details["not_applicable"] == ["axes", "axes_across", "sign"]


def test_fresh_noise_averages_out_over_the_epochs(measure):
    model = SmallModel(width=16, epochs=10, learning_rate=0.002)
    record = measure("labels", IsotropicNoise(2), ["direction", "direction_across"], model=model)
    curves = record.rounds
    assert curves["direction_across"].iloc[-1] > curves["direction"].max() + 0.05
    assert record.metrics["leak_auc"] == curves["direction_across"].iloc[-1]


@pytest.mark.parametrize(
    ("defense", "attack", "least"), [(None, "clusters_across", 0.95), (MaxNorm(), "axes", 0.7)]
)
def test_ten_classes(defense, attack, least, measure):
    model, data = SmallModel(epochs=3), Digits(clients=3).load()
    metrics = measure("labels", defense, [attack], data, model, party=2).metrics
    assert metrics["leak_accuracy"] > least
    assert "leak_auc" not in metrics


def test_summed_logits_show_every_label_by_its_sign(measure, make_data):
    record = measure(attacks=["sign"], data=make_data(4), model=SummedModel(epochs=1))
    assert record.metrics["leak_accuracy"] == 1
    assert not by_attack(record, "matched")["sign"]


def test_a_trained_bottom_reaches_unseen_rows_and_completion_stays_out_of_the_leak(measure):
    record = measure(attacks=["embedding_clusters", "completion"], party="shop")
    unseen = by_attack(record, "unseen_auc")
    assert unseen["embedding_clusters"] > record.metrics["leak_auc_baseline"] + 0.1
    assert record.metrics["completion_auc"] > 0.85
    assert record.metrics["leak_auc"] == by_attack(record, "auc")["embedding_clusters"]
    only = measure(attacks=["completion"])
    assert only.metrics["leak_auc"] is None
    assert "not measured" in only.notes[0]


@pytest.mark.parametrize("classes", [2, 4])
def test_gradients_from_a_training_on_shuffled_labels_give_chance(classes, make_data):
    data = make_data(classes)
    shuffled = np.random.default_rng(1).permutation(data.train.labels)
    other = replace(data, train=replace(data.train, labels=shuffled))
    model = SmallModel(width=16, epochs=2)
    trial = Trial(model, other, InferenceDefense(), 0, True, 0, torch.device("cpu"))
    attacks, kind = default_attacks("labels"), "auc" if classes == 2 else "accuracy"
    assert leak.measure(trial, attacks).metrics[f"leak_{kind}"] > 0.8
    trial.data = data
    metrics = leak.measure(trial, attacks).metrics
    assert metrics[f"leak_{kind}"] < 1 / classes + 0.08


@given(st.integers(0, 99), st.sampled_from([0.1, 0.3, 0.7]), st.sampled_from([1e-30, 1.0, 1e6]))
def test_the_direction_finds_its_own_sign_at_any_scale(seed, share, scale):
    generator = np.random.default_rng(seed)
    labels = (np.arange(200) < share * 200).astype(int)
    signal = (labels - share)[:, None] * generator.normal(size=8)
    gradients = (scale * (signal + 0.01 * generator.normal(size=(2, 200, 8)))).astype(np.float32)
    frequencies = np.array([1 - share, share])
    view = ClientView(gradients, np.zeros((2, 200), int), None, None, frequencies, False, 0)
    for attack in (Direction(1), Direction(scale="batch")):
        guess = attack.guess(view, None)
        assert guess.named
        assert score_guess("", guess, labels, view, None) == {"accuracy": 1, "auc": 1}


def test_the_scoring_never_turns_a_named_guess_round_but_warns(measure):
    class Backwards(Direction):
        def read(self, rows, view):
            return Guess(-super().read(rows, view).scores)

    record = measure(attacks={"backwards": Backwards()})
    assert by_attack(record, "auc")["backwards"] < 0.05
    assert record.metrics["leak_auc"] == 0.5
    assert "sign wrong" in record.notes[0]
    assert "taught half the labels" in record.notes[0]


def test_a_malformed_guess_is_refused(measure):
    class Broken(LabelAttack):
        def guess(self, view, known):
            return Guess(np.full((view.rounds.shape[1], 2), np.nan))

    with pytest.raises(UserError, match="broken must return a Guess"):
        measure(attacks={"broken": Broken()}, model=SmallModel(epochs=1))
