import pytest
from torch import nn

from vfl_repro.leakage.defenses import HiddenIndices
from vfl_repro.leakage.layouts import Horizontal, Vertical
from vfl_repro.leakage.solve.convolution import last_convolution
from vfl_repro.leakage.solve.images import ImageSolver
from vfl_repro.models.cafe import Cafe

# Like a trained model, it has far fewer active features than pixels.
SPARSE = Cafe((64, 24), (64, 16), (64, 16))


@pytest.mark.parametrize("layout", [Vertical(2), Horizontal(2)], ids=["vertical", "horizontal"])
def test_the_convolutions_gradient_gives_what_the_features_do_not(workers, attack, layout):
    side = workers(layout, count=8, model=SPARSE)
    short = attack(side, ImageSolver(48), rounds=16)
    full = attack(side, ImageSolver(48))
    assert "were not used: that takes about" in short.findings
    assert full.metrics["psnr"] > short.metrics["psnr"] + 15


def test_a_moving_model_with_few_features_is_not_called_safe(workers, attack):
    side = workers(Horizontal(1), count=8, model=SPARSE, learning_rate=1e-4)
    findings = attack(side, ImageSolver(12)).findings
    assert "hold more, but were not used: the model moves" in findings


@pytest.mark.parametrize(
    "after",
    [[nn.AvgPool2d(2), nn.ReLU()], [nn.MaxPool2d(3, 2), nn.ReLU()], [nn.Tanh()], [nn.Flatten()]],
)
def test_other_endings_are_left_alone(after):
    start = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)]
    assert last_convolution(nn.Sequential(*start, nn.ReLU(), nn.MaxPool2d(2))).pool == 2
    assert last_convolution(nn.Sequential(*start, *after)) is None


@pytest.mark.parametrize(
    "conditions",
    [{"learning_rate": 1e-3, "optimizer": "adam"}, {"defense": HiddenIndices()}],
    ids=["adam", "hidden indices"],
)
def test_one_round_shows_which_parts_belong_together(workers, attack, conditions):
    result = attack(workers(count=8, **conditions), ImageSolver(24), rounds=2)
    assert result.metrics["psnr_min"] > 25
    assert "Too few rounds" not in result.findings


class BentTop(Cafe):
    def networks(self, shape, parts, classes):
        bottoms, _ = super().networks(shape, parts, 8)
        return bottoms, nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, classes))


def test_parts_that_are_joined_by_a_guess_say_so(workers, attack):
    side = workers(count=8, model=BentTop((32, 128), (64, 16)))
    assert "which parts make up one image" in attack(side, ImageSolver(12), rounds=2).findings
