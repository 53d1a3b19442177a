from dataclasses import dataclass

import pytest
import torch
from sklearn.datasets import load_sample_images

from vfl_repro.leakage.layouts import Vertical
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.scores import score_images, summarise
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.models.cafe import Cafe


@pytest.fixture(scope="session")
def photos():
    """Crops of scikit-learn's two photographs: uint8, (images, 3, height, width)."""
    both = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    small = torch.nn.functional.avg_pool2d(both.permute(0, 3, 1, 2).float(), 6).byte()

    def photos(count, height=8, width=8, seed=0):
        generator = torch.Generator().manual_seed(seed)
        corners = torch.randint(10, 50, (count, 2), generator=generator).tolist()
        crops = [small[n % 2, :, y : y + height, x : x + width] for n, (y, x) in enumerate(corners)]
        return torch.stack(crops)

    return photos


@pytest.fixture
def workers(photos):
    """Workers on a narrow CAFE network, whose parts are 8×8 pixels."""

    def workers(layout=None, count=12, batch_size=4, images=None, model=None, given=False, **more):
        layout = layout or Vertical(2)
        if images is None:
            images = photos(count, 8 * layout.grid[0], 8 * layout.grid[1])
        setting = Setting(layout, len(images), batch_size, tuple(images.shape[1:]), 3, given)
        federation = build_federation(model or Cafe((32, 128), (64, 16), (64, 16)), setting)
        return Workers(federation, setting, images, torch.arange(len(images)) % 3, **more)

    return workers


@dataclass
class Result:
    metrics: dict
    findings: str
    rounds: int


@pytest.fixture
def attack():
    def attack(workers, inversion, rounds=None):
        trial = Trial(workers, inversion, rounds or inversion.default_rounds(workers.setting))
        recovery = trial.run()
        metrics = summarise(score_images(recovery, workers.images, workers.labels)[0])
        return Result(metrics | recovery.metrics, " ".join(recovery.findings), len(trial.losses))

    return attack
