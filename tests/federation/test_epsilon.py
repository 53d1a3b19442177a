"""Every ε is true of a person, in both studies that report one."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import optimize, stats
from torch import nn

from tests import soak
from vfl_repro import audit_inference
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.federation.defense import Guarantee
from vfl_repro.federation.guarantees import privacy_of_a_person, starts_fresh
from vfl_repro.federation.subject import defenders_seed
from vfl_repro.inference import LabelDP, Norm
from vfl_repro.inference.trial import TapedTraining
from vfl_repro.models import SmallModel
from vfl_repro.support.randomness import numpy_stream, secret_seed, stream_seed, torch_stream

VISITS = 20
INFERENCE = ("study=inference", "model.epochs=2")


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    """A table of 40 customers, each with one label and 20 rows."""
    path = tmp_path_factory.mktemp("visits") / "visits.csv"
    customers = np.repeat(np.arange(40), VISITS)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(800, 4))).add_prefix("x")
    table.assign(customer_id=customers, outcome=customers % 2).to_csv(path, index=False)
    keys = (f"dataset.path={path}", "dataset.label=outcome", "dataset.clients=2")
    return ("dataset=table", *keys, "model=small", "plots=false")


def exact_epsilon(shift, delta=1e-5):
    """Of telling two unit Gaussians apart whose means differ by `shift` (Balle and Wang 2018)."""

    def excess(epsilon):
        above = stats.norm.cdf(shift / 2 - epsilon / shift)
        return above - math.exp(epsilon) * stats.norm.cdf(-shift / 2 - epsilon / shift) - delta

    return optimize.brentq(excess, 0, 100)


def test_label_privacy_covers_all_of_a_customers_rows(run, visits):
    record = run(*INFERENCE, *visits, "defense=label_dp", "defense.epsilon=1")
    assert (record.metrics["epsilon"], record.metrics["delta"]) == (VISITS, 0)
    assert "Up to 20 rows belong together" in " ".join(record.notes)


def test_copies_of_an_image_count_together_on_tiles(run, tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (8, 8, 8), dtype=np.uint8)
    pictures[2] = pictures[4] = pictures[0]
    for number, picture in enumerate(pictures):
        folder = tmp_path / "images" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")
    record = run(
        *("study=leakage", "dataset=image_folder", f"dataset.path={tmp_path / 'images'}"),
        *("images=4", "batch_size=2", "rounds=2", "inversion=cafe", "defense=sample_clipping"),
    )
    assert "Up to 3 rows belong together" in " ".join(record.notes)


def test_noisy_embeddings_compose_over_a_customers_rows(run, visits, monkeypatch):
    monkeypatch.setattr("vfl_repro.inference.features.attacks.PATIENCE", 1)
    attack = ("feature_attack=[decoder]", "feature_attack.decoder.steps=0")
    defense = ("defense=embedding_noise", "defense.frozen=true", "defense.sigma=20")
    metrics = run(*INFERENCE, *visits, "secret=features", *attack, *defense).metrics
    # Each row is sent three times, each time under noise of its own.
    exact = exact_epsilon(2 * math.sqrt(3 * VISITS) / 20)
    assert exact < metrics["epsilon"] < 1.15 * exact
    assert metrics["delta"] == 1e-5


@pytest.mark.usefixtures("hasty_solver")
def test_clipped_gradients_allow_for_a_customers_rows_in_one_batch(run, visits):
    study = ("study=leakage", "images=40", "batch_size=40", "inversion.steps=1", "peer=false")
    defense = ("defense=sample_clipping", "defense.sigma=40", "batch_statistics=false")
    metrics = run(*study, *visits, *defense).metrics
    assert metrics["rounds_observed"] == 1
    exact = exact_epsilon(2 * VISITS / 40)
    assert exact < metrics["epsilon"] < 1.15 * exact


def test_a_users_guarantee_gets_the_general_bound_for_groups():
    own = Guarantee(math.log(2), "Mine.", delta=0.01)
    metrics, _ = privacy_of_a_person(own, largest_group=3, fresh_weights=True)
    assert metrics == pytest.approx({"epsilon": math.log(8), "delta": 0.01 * (1 + 2 + 4)})
    for too_many in (7, 10_000):
        metrics, (note,) = privacy_of_a_person(own, too_many, fresh_weights=True)
        assert metrics == {"epsilon": None}
        assert "rows that belong together" in note


class TargetEncoded(nn.Module):
    def __init__(self, means):
        super().__init__()
        self.register_buffer("means", means)
        self.layer = nn.Linear(1, 4)

    def forward(self, codes):
        return self.layer(self.means[codes.long()])


def test_a_buffer_that_was_fitted_on_the_labels_voids_epsilon():
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    record = audit_inference(
        [TargetEncoded(labels.float()), nn.Linear(4, 4)],
        nn.Linear(8, 2),
        [torch.arange(200)[:, None], torch.randn(200, 4)],
        labels,
        defense=LabelDP(0.1),
        attacks={"norm": Norm()},
        epochs=1,
    )
    assert record.metrics["epsilon"] is None
    assert "may have learnt" in " ".join(record.notes)


def with_bias(value):
    layer = nn.Linear(3, 1)
    nn.init.constant_(layer.bias, value)
    return layer


@pytest.mark.parametrize(
    ("build", "fresh"),
    [
        (lambda: nn.Sequential(with_bias(0), nn.BatchNorm1d(1)), True),
        (lambda: TargetEncoded(torch.tensor([0.0, 1.0, 1.0])), False),
        (lambda: with_bias(math.log(0.3 / 0.7)), False),  # the odds of the labels
    ],
)
def test_a_plug_in_starts_fresh_only_if_its_seed_decides_all_that_it_holds(build, fresh):
    assert starts_fresh(object(), build) == fresh


def test_counting_seeds_does_not_undo_randomised_labels():
    class Watched(LabelDP):
        def protect_labels(self, labels, generator):
            randomised = super().protect_labels(labels, generator)
            drawn.append(randomised)
            return randomised

    def randomised_labels(features):
        drawn.clear()
        split = Split((features,), labels)
        data = VerticalData("", split, split, split, (Client("bank"),), ("no", "yes"), "")
        cpu = torch.device("cpu")
        model = SmallModel(epochs=1)
        TapedTraining(model, data, Watched(0.1), party=0, gradients=True, seed=3, device=cpu)
        return drawn[0]

    drawn = []
    labels = np.arange(400) % 2
    features = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
    sent = randomised_labels(features)
    assert (randomised_labels(features.copy()) == sent).all()
    assert (randomised_labels(features + 1) == sent).mean() < 0.6
    for seed in range(20):
        replay = numpy_stream(defenders_seed(seed), "train labels")
        assert (LabelDP(0.1).protect_labels(labels, replay) == sent).mean() < 0.6


@soak.only
def test_rounds_whose_seeds_share_32_bits_get_different_secret_noise():
    def twins(seed):
        """The first two rounds that `manual_seed` cannot tell apart."""
        rounds = {}
        while (bits := stream_seed(seed, "noise", len(rounds)) % 2**32) not in rounds:
            rounds[bits] = len(rounds)
        return rounds[bits], len(rounds)

    def repeats(seed):
        first, second = (torch_stream(seed, "noise", number) for number in twins(seed))
        return torch.randn(8, generator=first).equal(torch.randn(8, generator=second))

    assert repeats(0)
    assert not repeats(secret_seed(0, np.arange(3)))


def test_a_secret_seed_fills_the_whole_of_torchs_generator():
    seed = secret_seed(0, np.arange(3))
    twister = np.random.MT19937()
    words = numpy_stream(seed, "noise", 7).integers(2**32, size=624)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    drawn = torch.randint(2**16, (2000,), generator=torch_stream(seed, "noise", 7))
    assert drawn.tolist() == (twister.random_raw(2000) % 2**16).tolist()
