import math

import pytest
import torch
from torch import nn

from vfl_repro.federation.privacy import batch_effect, keeps_samples_apart
from vfl_repro.leakage.defenses import ClippedNoise
from vfl_repro.leakage.layouts import Horizontal, Vertical
from vfl_repro.leakage.privacy import SampleClipping, most_releases, privacy
from vfl_repro.models.lenet import LeNet


class Stack:
    def __init__(self, *middle):
        self.middle = middle

    def networks(self, shape, parts, classes):
        layers = [nn.Flatten(), nn.Linear(192, 8), *self.middle]
        return [nn.Sequential(*layers)], nn.Linear(8, classes)


TWICE = nn.Linear(8, 8)
MODELS = {
    "cafe": None,
    "strided": LeNet(),
    "in place": Stack(nn.ReLU(inplace=True)),
    "a layer used twice": Stack(TWICE, nn.Tanh(), TWICE),
    "layer norm": Stack(nn.LayerNorm(8)),
}


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("model", MODELS)
def test_each_sample_is_clipped_by_itself(workers, model):
    side = workers(Horizontal(1), model=MODELS[model], defense=SampleClipping(sigma=0))
    parameters = list(side.model.parameters())
    by_sample = []
    for sample in side.batch(0)[:, None]:
        loss = side.model.training_step((side.parts(sample), side.labels[sample]))
        by_sample.append(flat(torch.autograd.grad(loss, parameters)))
    gradients = torch.stack(by_sample)
    norms = gradients.norm(dim=1, keepdim=True)
    side.defense.clip = float(norms.mean())
    expected = (gradients * (side.defense.clip / norms).clamp(max=1)).mean(0)
    sent = flat(side.respond(0)[0].gradients.values())
    assert (sent - expected).norm() < 1e-4 * expected.norm()


def test_the_noise_is_sigma_clips_on_the_sum(workers):
    quiet, noisy = (workers(defense=SampleClipping(2, sigma)).respond(0)[0] for sigma in (0, 3))
    noise = flat(noisy.gradients.values()) - flat(quiet.gradients.values())
    assert noise.std() == pytest.approx(3 * 2 / 4, rel=0.01)


def test_epsilon_counts_every_release_and_no_gain_from_sampling(workers):
    side = workers(defense=SampleClipping(sigma=20))
    metrics, (terms, public) = privacy(side, [(side.setting, 30), (side.setting, 45)])
    # 25 Gaussian releases of sensitivity 2 and spread 20 are one with μ = 0.5.
    tight = 1.99
    classic = 0.5**2 / 2 + 0.5 * math.sqrt(2 * math.log(1e5))
    assert tight < metrics["epsilon"] < classic
    assert "25 batches" in terms
    assert "the split" in public


def test_the_noise_follows_from_the_images_and_not_from_the_seed_alone(workers, photos):
    def noise(defense, images):
        side = workers(images=images, defense=defense)
        return flat(side.respond(0)[0].gradients.values())

    images = photos(12, 8, 16)
    other = images.clone()
    other[0, 0, 0, 0] ^= 1
    private = SampleClipping(sigma=100)
    assert noise(private, images).equal(noise(private, images.clone()))
    pair = torch.stack([noise(private, images), noise(private, other)])
    assert abs(pair.corrcoef()[0, 1]) < 0.02
    # A defence without an ε keeps the noise of its seed.
    plain = ClippedNoise(sigma=100)
    torch.testing.assert_close(noise(plain, images), noise(plain, other), atol=0.01, rtol=0)


def test_a_filled_up_batch_releases_a_sample_twice(workers):
    setting = workers(Vertical(2), count=10).setting
    assert [most_releases(setting, rounds) for rounds in (0, 2, 3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("defense", "middle", "fresh", "reason"),
    [
        (ClippedNoise(), nn.ReLU(), True, "not each sample"),
        (SampleClipping(sigma=0), nn.ReLU(), True, "no noise"),
        (SampleClipping(), nn.BatchNorm1d(8, track_running_stats=False), True, "batch norm"),
        (SampleClipping(), nn.ReLU(), False, "may have learnt"),
    ],
)
def test_there_is_no_epsilon_without_a_guarantee(workers, defense, middle, fresh, reason):
    side = workers(Horizontal(1), model=Stack(middle), defense=defense)
    metrics, (note,) = privacy(side, [(side.setting, 3)], fresh)
    assert metrics == {"epsilon": None}
    assert reason in note


def test_the_study_counts_the_training_before_the_watch(run):
    command = ["study=leakage", "images=8", "batch_size=4", "model.channels=[4,4]", "rounds=4"]
    command += ["inversion=cafe", "defense=sample_clipping", "plots=false"]
    plain = run(*command)
    trained = run(*command, "trained_rounds=2")
    assert 0 < plain.metrics["epsilon"] < trained.metrics["epsilon"]
    assert any("3 batches" in note for note in trained.notes)


ROWS = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("forward", "apart"),
    [
        (torch.tanh, True),
        (lambda rows: rows - rows.mean(0), False),
        (lambda rows: rows + 1e-4 * rows.mean(0), False),
        (lambda rows: rows * math.nan, False),
    ],
)
def test_even_a_faint_effect_of_other_samples_is_found(forward, apart):
    assert keeps_samples_apart(nn.Identity(), lambda rows: forward(ROWS[rows]), 8) == apart


def test_the_effect_of_a_batch_is_a_share_of_the_outputs_spread():
    values = torch.tensor([[0.0], [4.0], [6.0]])

    def centred(rows):
        return values[rows] - values[rows].mean()

    # The first sample gives -2 beside the second, and -3 beside the third.
    assert batch_effect(centred, 2, kept=[0], others=[2]) == 0.5
