import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro import UserError
from vfl_repro.data import Digits
from vfl_repro.inference import (
    Bottleneck,
    ClientView,
    Direction,
    DistanceCorrelation,
    Guess,
    InferenceDefense,
    IsotropicNoise,
    KnownLabels,
    LabelAttack,
    MaxNorm,
    SummedModel,
)
from vfl_repro.inference.labels import leak
from vfl_repro.inference.labels.attacks import Mixture, Pursuit
from vfl_repro.inference.labels.leak import score_guess
from vfl_repro.inference.run import default_attacks
from vfl_repro.inference.trial import TapedTraining
from vfl_repro.models import SmallModel
from vfl_repro.support import progress


def by_attack(record, column):
    return record.tables["attacks"].set_index("attack")[column]


def test_bare_gradients_give_away_labels_that_the_clients_features_do_not(measure):
    record = measure()
    metrics, aucs = record.metrics, by_attack(record, "auc")
    assert min(metrics["leak_auc"], metrics["leak_accuracy"], aucs["direction_across"]) > 0.97
    assert aucs["norm"] > 0.75
    assert max(metrics["leak_auc_baseline"], metrics["baseline_auc"]) < 0.57
    assert metrics["unseen_auc"] < 0.6  # the labels of new rows do not follow from its features
    assert metrics["test_auc"] > 0.85
    assert metrics["epsilon"] is None
    assert record.details["not_applicable"] == ["axes", "axes_across", "sign"]


def test_a_client_that_trains_on_its_inferred_labels_gets_new_rows_right(measure):
    attacks = ["clusters_across", "completion", "self_training"]
    record = measure("labels", None, attacks, Digits(clients=3).load(), SmallModel(epochs=3), 2)
    unseen = by_attack(record, "unseen_accuracy")
    assert record.metrics["unseen_accuracy"] == unseen["self_training"] > unseen["completion"] + 0.1
    assert by_attack(record, "labels_known")["self_training"] == 0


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


@pytest.mark.parametrize(
    ("defense", "classes"),
    [(Bottleneck(1), 2), (Bottleneck(0.1), 4), (DistanceCorrelation(3), 4)],
    ids=["bottleneck", "bottleneck-4", "distance-correlation-4"],
)
def test_a_penalty_does_not_hide_the_labels(defense, classes, measure, make_data):
    attacks = ["clusters_across", "weighted_clusters_across", "pursuit"]
    record = measure("labels", defense, attacks, make_data(classes), SmallModel(epochs=6))
    kind = "auc" if classes == 2 else "accuracy"
    found = by_attack(record, kind)
    assert found["pursuit"] > 0.95
    assert found["pursuit"] > found.drop("pursuit").max() + 0.1
    assert record.metrics[f"probe_{kind}"] > 0.9
    assert record.rounds[f"leak_{kind}"].iloc[-1] == found["pursuit"]


def made_up_view(gradients, labels, features):
    rounds = np.zeros(gradients.shape[:2], int)
    frequencies = np.bincount(labels) / len(labels)
    return ClientView(
        gradients.astype(np.float32), rounds, features, features, frequencies, False, 0
    )


@pytest.mark.parametrize("epochs", [1, 4])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.95, 0.05), (0.1, 0.2, 0.3, 0.4)])
def test_pursuit_finds_faint_groups_beside_louder_noise_and_a_two_valued_feature(shares, epochs):
    generator = np.random.default_rng(0)
    labels = generator.choice(len(shares), 800, p=shares)
    features = generator.normal(size=(800, 3))
    features[:, 0] = generator.permutation(labels)  # as cleanly grouped as the labels
    gradients = 0.01 * generator.normal(size=(epochs, 800, 8))
    for epoch in gradients:
        epoch += 0.2 * generator.normal(size=(len(shares), 8))[labels]
        epoch += 3 * features @ generator.normal(size=(3, 8))
        epoch += np.outer(generator.normal(size=800), generator.normal(size=8))
    view = made_up_view(gradients, labels, features)
    assert score_guess("", Pursuit().guess(view, None), labels, view)["accuracy"] > 0.98


def test_the_mixture_adds_what_the_features_tell_to_noisy_gradients():
    generator = np.random.default_rng(0)
    labels = generator.integers(4, size=2000)
    gradients = 2 * np.eye(4, 8)[labels] + generator.normal(size=(1, 2000, 8))
    noise = generator.normal(size=(2000, 4))

    def accuracy(features):
        view = made_up_view(gradients, labels, features)
        return score_guess("", Mixture().guess(view, None), labels, view)["accuracy"]

    # The nearest true mean is right for 82% of the rows.
    assert accuracy(noise) == pytest.approx(0.82, abs=0.04)
    assert accuracy(noise + 2 * np.eye(4)[labels]) > 0.9


@pytest.mark.parametrize("classes", [2, 3, 40])
def test_every_attack_bears_blank_messages_and_classes_without_rows(classes):
    labels = np.arange(30) % (classes - 1 if classes > 2 else 2)
    view = made_up_view(np.zeros((2, 30, 4)), labels, np.zeros((30, 2)))
    view = replace(view, frequencies=np.bincount(labels, minlength=classes) / 30)
    for name, attack in default_attacks("labels").items():
        if not attack.labels_needed(view) and (guess := attack.guess(view, None)):
            assert score_guess(name, guess, labels, view)["accuracy"] <= 0.5


@pytest.mark.parametrize("name", ["clusters", "axes", "pursuit", "mixture", "completion"])
def test_a_time_limit_stops_an_attack_midway(name, monkeypatch):
    generator = np.random.default_rng(0)
    labels = np.arange(300) % 50
    view = made_up_view(generator.normal(size=(1, 300, 8)), labels, generator.normal(size=(300, 4)))
    known = KnownLabels(np.arange(150), labels[:150])
    # A clock that ticks when it is read: the limit passes at the attack's second look.
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    with progress.until(1.5), pytest.raises(progress.OutOfTimeError):
        default_attacks("labels")[name].guess(view, known)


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
    trial = TapedTraining(model, other, InferenceDefense(), 0, True, 0, torch.device("cpu"))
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
