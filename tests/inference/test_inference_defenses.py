import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from torch import nn

from vfl_repro.federation.exchange import Exchange
from vfl_repro.inference import (
    Bottleneck,
    ClientVotes,
    Decoder,
    DistanceCorrelation,
    EmbeddingNoise,
    InferenceDefense,
    Inversion,
    IsotropicNoise,
    LabelDP,
    Marvell,
    MaxNorm,
    NarrowEmbedding,
    NoGradients,
    OwnArchitecture,
)
from vfl_repro.inference.defenses.labels import solve
from vfl_repro.inference.defenses.penalties import distance_correlation
from vfl_repro.inference.run import as_defense
from vfl_repro.inference.trial import TapedTraining
from vfl_repro.leakage.defenses import Pruning, Quantization
from vfl_repro.models import SmallModel

CPU = torch.device("cpu")
VARIANCES = st.floats(1e-4, 3)


def generator():
    return torch.Generator().manual_seed(0)


def two_classes(rows=20_000, width=4):
    labels = (torch.arange(rows) % 4 == 0).long()
    noise = torch.randn(rows, width, generator=generator().manual_seed(1))
    return (labels[:, None] - 0.25) * torch.ones(width) + noise * (
        0.1 + 0.2 * labels[:, None]
    ), labels


@given(
    VARIANCES, VARIANCES, st.floats(0.02, 0.98), st.sampled_from([1, 2, 32]), st.floats(0.01, 25)
)
@example(0.01, 0.01, 0.5, 8, 1.0)
def test_marvell_matches_a_brute_force_minimum(u, v, p, d, s):
    def objective(a0, b0, a1, b1):
        across = (d - 1) * ((b0 + u) / (b1 + v) + (b1 + v) / (b0 + u))
        return across + (a0 + u + 1) / (a1 + v) + (a1 + v + 1) / (a0 + u)

    (a0, b0), (a1, b1) = solve(u, v, p, d, s)
    assert p * (a1 + (d - 1) * b1) + (1 - p) * (a0 + (d - 1) * b0) == pytest.approx(s)
    assert 0 <= b0 <= a0 * (1 + 1e-9)
    assert 0 <= b1 <= a1 * (1 + 1e-9)
    # Every way to share the power between the classes, and in each between along and across.
    steps = np.r_[0, np.geomspace(1e-4, 1, 40)]
    share, ratio0, ratio1 = np.meshgrid(np.linspace(0, 1, 81), steps, steps, sparse=True)
    along0 = s * (1 - share) / (1 - p) / (1 + (d - 1) * ratio0)
    along1 = s * share / p / (1 + (d - 1) * ratio1)
    brute = objective(along0, ratio0 * along0, along1, ratio1 * along1).min()
    assert objective(a0, b0, a1, b1) <= brute * (1 + 1e-6)


def test_marvell_spends_its_power_and_never_sends_a_batch_bare():
    gradient, labels = two_classes()
    noise = Marvell(2).protect_gradient(gradient, labels, 0, generator()) - gradient
    assert noise.square().sum(1).mean() == pytest.approx(2 * 4, rel=0.05)
    sent = gradient + noise
    across = [(sent[labels == k] @ torch.tensor([1.0, -1, 0, 0])).var() for k in (0, 1)]
    assert across[0].item() == pytest.approx(across[1].item(), rel=0.1)
    for some in (labels == 0, torch.arange(len(labels)) < 2):
        sent = Marvell().protect_gradient(gradient[some], labels[some], 0, generator())
        assert sent.isfinite().all()
        assert (sent != gradient[some]).all()


def test_max_norm_evens_out_the_norms_and_isotropic_noise_has_its_size():
    gradient, labels = two_classes()
    largest = gradient.norm(dim=1).max().item()
    sent = MaxNorm().protect_gradient(gradient, labels, 0, generator())
    for k in (0, 1):
        assert sent[labels == k].square().sum(1).mean() == pytest.approx(largest**2, rel=0.06)
    assert torch.cosine_similarity(sent, gradient).abs().min() > 0.999
    assert not MaxNorm().protect_gradient(0 * gradient, labels, 0, generator()).any()
    noise = IsotropicNoise(3).protect_gradient(gradient, labels, 0, generator()) - gradient
    assert noise.square().sum(1).mean().sqrt() == pytest.approx(3 * largest, rel=0.02)


def test_randomised_response_has_the_odds_that_it_claims(make_data):
    defense = TapedTraining(
        SmallModel(epochs=1), make_data(4), LabelDP(1.5), 0, True, 0, CPU
    ).defense
    counts = np.bincount(defense.protect_labels(np.full(200_000, 2), np.random.default_rng(0)))
    assert np.log(counts[2] / counts[[0, 1, 3]]) == pytest.approx(1.5, abs=0.03)


def test_label_dp_holds_the_leak_to_its_bound_and_the_model_still_learns(measure, make_data):
    # The gradients also carry what other clients' features tell, so here those tell nothing.
    unrelated = make_data()
    np.random.default_rng(0).shuffle(unrelated.train.labels)
    metrics = measure("labels", LabelDP(1), data=unrelated).metrics
    assert metrics["epsilon"] == 1
    assert metrics["attack_auc"] == pytest.approx(math.e / (1 + math.e), abs=0.06)
    assert measure("labels", LabelDP(1), ["norm"]).metrics["test_auc"] > 0.8


@pytest.fixture
def same_noise(monkeypatch):
    """For comparing trainings on different rows, each of which would get noise of its own."""
    monkeypatch.setattr("vfl_repro.inference.trial.noise_of", lambda *_: 0)


@pytest.mark.usefixtures("same_noise")
def test_under_label_dp_no_true_label_reaches_the_training_or_the_choice_of_epoch(make_data):
    class Fixed(LabelDP):
        def protect_labels(self, labels, generator):
            return generator.integers(2, size=len(labels))

    data, flipped = make_data(), make_data()
    for split in (flipped.train, flipped.validation):
        split.labels[:] = 1 - split.labels
    trials = [
        TapedTraining(SmallModel(epochs=3), d, Fixed(), 0, True, 0, CPU) for d in (data, flipped)
    ]
    assert trials[0].tape.values.equal(trials[1].tape.values)
    torch.testing.assert_close(*(trial.federation.state_dict() for trial in trials), rtol=0, atol=0)


def test_no_gradients_leaves_nothing_to_read(measure):
    record = measure("labels", NoGradients())
    assert record.metrics["leak_auc"] < 0.57
    assert record.metrics["test_auc"] > 0.85
    assert "direction_across" in record.details["not_applicable"]


def test_listening_without_a_defence_leaves_the_weights_of_plain_training(make_data):
    model, data = SmallModel(epochs=2), make_data()
    heard = TapedTraining(model, data, InferenceDefense(), 0, True, 7, CPU).federation
    plain = model.federation(data, CPU, Exchange())
    torch.testing.assert_close(heard.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_distance_correlation_is_szekelys():
    x = np.random.default_rng(0).normal(size=(40, 3))
    y = x[:, :1] ** 2
    centre = np.eye(40) - 1 / 40
    a = centre @ cdist(x, x) @ centre
    b = centre @ cdist(y, y) @ centre
    expected = math.sqrt((a * b).sum() / math.sqrt((a * a).sum() * (b * b).sum()))
    assert distance_correlation(torch.tensor(x), torch.tensor(y)) == pytest.approx(expected, 1e-4)
    same = torch.ones(5, 2, requires_grad=True)
    distance_correlation(same, torch.eye(5)).backward()
    assert same.grad.isfinite().all()


@pytest.mark.parametrize("defense", [DistanceCorrelation(3), Bottleneck(1)], ids=type)
def test_a_penalty_for_the_labels_changes_the_gradients_and_not_the_embeddings(defense, make_data):
    def first_round(chosen, gradients):
        tape = TapedTraining(SmallModel(epochs=1), make_data(), chosen, 1, gradients, 0, CPU).tape
        return tape.values[tape.rounds == 0]

    assert first_round(defense, False).equal(first_round(InferenceDefense(), False))
    assert not first_round(defense, True).allclose(first_round(InferenceDefense(), True))


@pytest.mark.parametrize(
    "defense",
    [
        EmbeddingNoise(sigma=1),
        NarrowEmbedding(1),
        ClientVotes(),
        Bottleneck(0.1, "features"),
        Pruning(0.97),
    ],
    ids=lambda defense: type(defense).__name__,
)
def test_feature_defences_lower_the_leak(defense, measure):
    metrics = measure("features", defense, {"decoder": Decoder(0)}, party=2).metrics
    assert metrics["leak_r2"] < 0.8
    assert metrics["epsilon"] is None


def test_clients_lower_their_distance_correlation_with_their_features(make_data):
    def correlation(defense):
        trial = TapedTraining(
            SmallModel(epochs=3, learning_rate=0.01), data, defense, 0, False, 0, CPU
        )
        features = torch.tensor(data.train.features[0][:200])
        return distance_correlation(trial.sent(np.arange(200))[0], features)

    data = make_data()
    assert correlation(DistanceCorrelation(10, "features")) < correlation(InferenceDefense()) - 0.1


@pytest.mark.parametrize(
    "defense",
    [
        IsotropicNoise(),
        MaxNorm(),
        Marvell(),
        LabelDP(),
        NoGradients(),
        DistanceCorrelation(),
        Bottleneck(),
        EmbeddingNoise(frozen=True),
        NarrowEmbedding(),
        ClientVotes(),
        DistanceCorrelation(protects="features"),
        Bottleneck(protects="features"),
    ],
    ids=lambda defense: f"{type(defense).__name__}-{defense.protects}",
)
def test_a_defended_bottom_may_look_up_codes(defense, measure, make_data):
    def coded(split):
        codes = [np.digitize(share, [-0.7, 0, 0.7]) for share in split.features]
        return replace(split, features=tuple(codes))

    data = make_data(rows=600)
    data = replace(
        data, train=coded(data.train), validation=coded(data.validation), test=coded(data.test)
    )
    bottoms = [nn.Sequential(nn.Embedding(4, 4), nn.Flatten()) for _ in range(2)]
    network = SimpleNamespace(bottoms=bottoms, top=nn.Linear(32, 2))
    model = OwnArchitecture(network, epochs=2, batch_size=16, learning_rate=0.03)
    # The second client's codes tell of the labels, and no defence here hides all of that.
    if defense.protects == "labels":
        record = measure("labels", defense, ["pursuit", "completion"], data, model, party=2)
        assert record.metrics["completion_auc"] > 0.7
    else:
        attacks = {"decoder": Decoder(0), "inversion": Inversion(20)}
        record = measure("features", defense, attacks, data, model, party=2)
        assert record.details["not_applicable"] == []
        assert record.metrics["leak_r2"] > record.metrics["labels_r2"]


def test_compression_acts_on_the_secrets_message():
    values = torch.randn(8, 8, generator=generator(), requires_grad=True)
    for secret in ("labels", "features"):
        defense = as_defense(Quantization(2), secret)
        up = defense.protect_embedding(values, 0, generator())
        down = defense.protect_gradient(values.detach(), None, 0, generator())
        assert (len(down.unique()), len(up.unique())) == (
            (3, 64) if secret == "labels" else (64, 3)
        )
        assert (torch.autograd.grad(up.sum(), values)[0] == 1).all()


@pytest.mark.usefixtures("same_noise")
def test_epsilon_covers_every_release_and_needs_a_frozen_bottom(measure, make_data):
    attacks, model = {"decoder": Decoder(0)}, SmallModel(epochs=3)
    trained = measure("features", EmbeddingNoise(sigma=4), attacks, model=model)
    assert trained.metrics["epsilon"] is None
    assert any("defense.frozen=true" in note for note in trained.notes)

    # Four releases of a Gaussian mechanism whose sensitivity is twice the clip, exactly.
    mu = math.sqrt(4) * 2 / 4

    def excess(epsilon):
        tails = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return tails[0] - math.exp(epsilon) * tails[1] - 1e-5

    frozen = EmbeddingNoise(clip=0.5, sigma=4, frozen=True)
    epsilon = measure("features", frozen, attacks, model=model).metrics["epsilon"]
    assert 1 <= epsilon / optimize.brentq(excess, 0, 50) < 1.15
    assert measure("labels", frozen, ["norm"], model=model).metrics["epsilon"] is None

    data, changed = make_data(), make_data()
    changed.train.features[0][0] = 1000
    trials = [TapedTraining(model, rows, frozen, 0, False, 0, CPU) for rows in (data, changed)]
    moved = (trials[0].tape.values - trials[1].tape.values).norm(dim=2)
    assert (moved > 1e-5).sum(1).tolist() == [1, 1, 1]
    assert moved.max() <= 2 * 0.5
    assert trials[0].sent(np.arange(500))[0].std() == pytest.approx(4 * 0.5, rel=0.05)
