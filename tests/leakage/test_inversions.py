from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml
from hydra.utils import get_object
from torch import nn

from tests import soak
from vfl_repro.errors import UserError
from vfl_repro.leakage import settings
from vfl_repro.leakage.cafe import Cafe
from vfl_repro.leakage.defenses import ClippedNoise, HiddenIndices
from vfl_repro.leakage.layouts import Horizontal, Vertical
from vfl_repro.leakage.network import first_linears
from vfl_repro.leakage.regression import FeatureRegression, rounds_for_full_rank
from vfl_repro.leakage.single_batch import Dlg, InvertingGradients
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.trial import Trial
from vfl_repro.models.cafe import Cafe as CafeModel
from vfl_repro.models.lenet import LeNet
from vfl_repro.studies.configs import CONF

BOTH = pytest.mark.parametrize(
    "layout", [Vertical(2), Horizontal(2)], ids=["vertical", "horizontal"]
)


@BOTH
def test_regression_gives_the_true_features(workers, layout):
    side = workers(layout)
    layers = first_linears(side.model)
    regression = FeatureRegression(side.setting, layers)
    for number in range(rounds_for_full_rank(side.setting) + 12):
        if number == 10:
            assert regression.features() is None
        regression.observe(side.respond(number)[0])
    parts = layout.split(side.images / 255)
    true = torch.stack([layer.encoder(part) for layer, part in zip(layers, parts, strict=True)])
    assert (regression.features() - true).norm() < 1e-4 * true.norm()
    assert regression.misfit() < 1e-4


@BOTH
def test_solve_recovers_colour_images_exactly(workers, attack, layout):
    model = CafeModel(vertical_widths=(64,), horizontal_widths=(64,))
    result = attack(workers(layout, count=10, model=model), Solve(450))
    assert result.metrics["psnr"] > 60
    assert result.metrics["exact_share"] >= result.metrics["confirmed_share"] > 0.5
    assert result.metrics["separated_share"] == 1


def test_solve_recovers_grey_images_of_odd_sizes(workers, attack, photos):
    result = attack(workers(Horizontal(1), images=photos(8, 8, 9)[:, :1]), Solve())
    assert result.metrics["psnr"] > 30


@pytest.mark.parametrize(
    "conditions",
    [
        {"learning_rate": 0.05},
        {"learning_rate": 1e-4, "optimizer": "adam"},
        {"defense": HiddenIndices()},
    ],
    ids=["sgd", "adam", "hidden indices"],
)
def test_solve_needs_neither_a_still_model_nor_indices(workers, attack, conditions):
    metrics = attack(workers(count=8, **conditions), Solve(60), rounds=16).metrics
    assert metrics["separated_share"] > 0.8
    assert metrics["psnr"] > 30


def test_one_horizontal_gradient_gives_its_whole_batch(workers, attack):
    result = attack(workers(Horizontal(2), count=8, batch_size=8), Solve(60))
    assert result.rounds == 1
    assert result.metrics["psnr"] > 30


def test_solve_averages_noise_away_and_says_so(workers, attack):
    noise = ClippedNoise(1e3, 1e-4)
    short, long = (
        attack(workers(Horizontal(1), defense=noise), Solve(30), rounds) for rounds in (12, 60)
    )
    assert "Too few rounds" in short.findings
    assert "noisy" in long.findings
    assert long.metrics["psnr"] > short.metrics["psnr"] + 1


class Linear:
    """Identical labels give this network's first layer identical rows of V."""

    def networks(self, shape, parts, classes):
        return [nn.Sequential(nn.Flatten(), nn.Linear(192, 16))], nn.Linear(16, classes)


def test_solve_names_an_ill_conditioned_batch(workers, attack):
    result = attack(workers(Horizontal(1), model=Linear()), Solve(30), rounds=9)
    assert "ill-conditioned: its gradient has rank 2, not 4" in result.findings


@pytest.mark.parametrize("layout", [Vertical(2), *soak.also(Horizontal(2))], ids=type)
def test_cafe_recovers_images_and_labels(workers, attack, layout):
    result = attack(workers(layout, count=8), Cafe(), rounds=80)
    assert result.metrics["psnr"] > 25
    assert result.metrics["label_accuracy"] == 1
    assert not result.findings


def test_cafe_says_when_it_has_no_features(workers, attack):
    assert "H was not recovered" in attack(workers(), Cafe(), rounds=3).findings


def test_each_of_cafes_terms_can_be_switched_off(workers):
    side = workers(Horizontal(1), count=4, batch_size=2)

    def fakes(rounds, **weights):
        cafe = Cafe(**({"beta": 0, "xi": 0, "gamma": 0} | weights))
        return Trial(side, cafe, rounds).run().images

    plain = fakes(2)
    assert fakes(2, beta=1, xi=2).equal(plain)
    assert fakes(2, gamma=1).equal(plain), "H cannot be known yet"
    assert not fakes(2, beta=1).allclose(plain)
    assert not fakes(2, distance="cosine").allclose(plain)
    assert not fakes(12, gamma=1).allclose(fakes(12))


def test_dlg_recovers_a_single_image_from_a_smooth_network(workers, attack):
    result = attack(workers(Horizontal(1), count=1, batch_size=1, model=LeNet()), Dlg(200, 0))
    assert result.metrics["psnr"] > 25
    assert result.metrics["label_accuracy"] == 1


def test_inverting_gradients_recovers_a_single_image_through_relus(workers, attack, photos):
    side = workers(Horizontal(1), images=photos(1, 16, 16), batch_size=1)
    result = attack(side, InvertingGradients(150, tv=0.03))
    assert result.metrics["psnr"] > 20
    assert result.metrics["label_accuracy"] == 1


@soak.only
def test_dlg_spends_its_steps_although_relus_stall_the_line_search(workers, attack, photos):
    distances = []

    class Counted(Dlg):
        def mismatch(self, *arguments):
            value = super().mismatch(*arguments)
            distances.append(float(value.detach()))
            return value

    attack(workers(Horizontal(1), images=photos(4, 16, 16), batch_size=4), Counted(300, 0))
    assert 300 <= len(distances) <= 326  # a last line search may take 25 more
    assert min(distances[150:]) < min(distances[:150])


def test_dlg_counts_its_restarts(workers, attack):
    assert attack(workers(count=8), Dlg(steps=2, restarts=2)).metrics["restarts"] == 4


@pytest.mark.parametrize(("batch_xi", "penalised"), [(0.4, True), (0.5, False)])
def test_the_authors_gate_acts_on_the_whole_batch(batch_xi, penalised):
    images = torch.zeros(2, 1, 8, 8)
    images[0, :, ::2] = 1  # a total variation of 0.875 a value, beside a flat image
    inversion = Cafe(gate="batch", batch_xi=batch_xi)
    inversion._fade = lambda number: 1.0
    assert bool(inversion._prior(images, 0) > 0) == penalised


def test_the_authors_workers_end_in_a_relu():
    for final_relu in (False, True):
        (bottom, _), _ = CafeModel(final_relu=final_relu).networks((1, 8, 8), 2, 10)
        assert bool(bottom(torch.ones(4, 1, 8, 8)).min() >= 0) == final_relu


def test_every_option_in_conf_has_settings_with_its_keys():
    checked = set()
    for path in Path(CONF).glob("*/*.yaml"):
        keys = yaml.safe_load(path.read_text()) or {}
        target = keys.pop("_target_", "")
        if target.startswith("vfl_repro.leakage."):
            kind = get_object(target)
            declared = getattr(settings, f"{kind.__name__}Settings")
            assert issubclass(kind, declared)
            assert declared.group == path.parent.name
            assert {field.name for field in fields(declared)} == set(keys)
            checked.add(declared.group)
    assert checked == {"inversion", "defense", "federation"}


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        (Solve, {"steps": 0}, "inversion.steps=0 is not valid. Use a whole number from 1 to"),
        (Cafe, {"gate": "imgae"}, "inversion.gate=imgae is not known. Use one of: image, batch"),
        (ClippedNoise, {"clip": 0}, "defense.clip=0 is not valid. Use a number above 0"),
        (Vertical, {"workers": True}, "federation.workers=True is not valid"),
    ],
)
def test_a_bad_setting_is_named(kind, keys, message):
    with pytest.raises(UserError, match=message):
        kind(**keys)
