from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from vfl_repro import audit_inference
from vfl_repro.data.types import Client
from vfl_repro.inference import (
    Decoder,
    EmbeddingNoise,
    Inversion,
    OwnArchitecture,
    ServerView,
    SideKnowledge,
    UnSplit,
)
from vfl_repro.inference.features.scores import Scorer
from vfl_repro.models import SmallModel
from vfl_repro.support.runtime import seeded


def test_embeddings_give_away_each_column_and_the_rest_of_the_view_does_not(measure):
    record = measure("features")
    columns = record.tables["columns"].set_index("column")
    assert list(columns.index) == list("abcd")
    assert columns[["decoder_r2", "inversion_r2"]].min(axis=None) > 0.95
    assert abs(record.metrics["baseline_r2"]) < 0.05


def test_the_baseline_has_what_the_labels_and_the_other_clients_tell(measure, make_data):
    data = make_data()
    for split in (data.train, data.validation, data.test):
        split.features[1][:, 3] = split.features[0][:, 0]
    record = measure("features", data=data, party="shop")
    baseline = record.tables["columns"].set_index("column")["baseline_r2"]
    assert baseline["h"] > 0.9 > baseline["e"] > 0.25 > baseline["f"]


def test_a_linear_bottom_is_inverted_exactly(measure):
    network = SimpleNamespace(bottoms=[nn.Linear(4, 6), nn.Linear(4, 6)], top=nn.Linear(12, 2))
    model = OwnArchitecture(network, epochs=1)
    assert measure("features", None, {"it": Inversion(1)}, model=model).metrics["leak_r2"] > 0.99999


def test_the_decoder_averages_fresh_noise_over_the_epochs(measure):
    defense, model = EmbeddingNoise(sigma=0.2, frozen=True), SmallModel(width=16, epochs=10)
    record = measure("features", defense, {"decoder": Decoder(0)}, model=model)
    last = record.rounds.iloc[-1]
    assert min(record.metrics["leak_r2"], last["linear_r2"]) > last["one_epoch_r2"] + 0.2


def test_unsplit_sees_images_through_a_convolution_whose_weights_it_does_not_know():
    with seeded(0):
        images = nn.functional.interpolate(torch.rand(32, 1, 3, 3), 12, mode="bilinear")
        bottom, clone = (nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Flatten()) for _ in "ab")
    sent, nothing = bottom(images).detach()[None], torch.zeros(32, 0)
    view = ServerView(sent, nothing, nothing, (1, 12, 12), (0.0, 1.0), 0)
    rebuilt = UnSplit().rebuild(view, SideKnowledge(architecture=clone))
    # A clone cannot tell an image from its negative.
    assert abs(np.corrcoef(rebuilt.flatten(), images.flatten())[0, 1]) > 0.7


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 4)
        self.mix = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU())

    def forward(self, numbers, codes):
        return self.mix(torch.cat([numbers, self.table(codes[:, 0])], dim=1))


@pytest.mark.parametrize("form", ["one code", "three codes", "numbers and a code"])
def test_codes_that_a_bottom_looks_up_are_inverted(form):
    generator = np.random.default_rng(0)
    bank, numbers = generator.normal(size=(2, 400, 2))
    codes = generator.integers(40, size=(400, 3))
    with seeded(0):
        bottom, shop = {
            "one code": (nn.Embedding(40, 16), codes[:, 0]),
            "three codes": (
                nn.Sequential(nn.Embedding(40, 4), nn.Flatten(), nn.Linear(12, 16)),
                codes,
            ),
            "numbers and a code": (Shop(), (numbers, codes[:, :1])),
        }[form]
    record = audit_inference(
        [nn.Linear(2, 4), bottom],
        nn.Linear(20, 2),
        [bank, shop],
        (bank[:, 0] > 0).astype(int),
        secret="features",
        party=2,
        attacks={"decoder": Decoder(0), "inversion": Inversion(200), "unsplit": UnSplit()},
        epochs=1,
    )
    assert record.tables["columns"]["inversion_r2"].min() > 0.9
    assert record.details["not_applicable"] == ["unsplit"]


def test_scores_by_column():
    true = torch.tensor([[1.0, 5], [2, 5], [3, 5], [6, 5]])
    scorer = Scorer(Client("shop", ("spend", "constant")), true, (2,), None)
    assert scorer.overall(true) == {"r2": 1}
    assert scorer.overall(true.mean(0).expand(4, 2)) == {"r2": 0}
    assert scorer.by_column(true + 1)["r2"].tolist() == pytest.approx(
        [1 - 4 / 14, np.nan], nan_ok=True
    )


def test_scores_of_narrow_strips():
    true = torch.rand(5, 28 * 4, generator=torch.Generator().manual_seed(0)) - 0.5
    scorer = Scorer(Client("strip"), true, (1, 28, 4), (-1.0, 1.0))
    assert scorer.overall(true)["ssim"] == pytest.approx(1, abs=1e-4)
    assert scorer.overall(true + 0.2)["psnr"] == pytest.approx(20, abs=1e-3)
    assert abs(scorer.overall(true.flip(0).roll(1, 1))["ssim"]) < 0.2
