"""The Python calls on a machine with a card, with models that CUDA treats differently."""

import pytest
import torch
from torch import nn

from vfl_repro import Threat, UserError, audit, audit_federation, audit_inference, audit_leakage
from vfl_repro.evasion import WhiteBox
from vfl_repro.inference import Inversion
from vfl_repro.leakage.solve import Solve

pytestmark = [
    pytest.mark.usefixtures("empty_home", "short_loops"),
    pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN"),
]


class Recurrent(nn.Module):
    """cuDNN gives no gradient of it in evaluation mode, and never a second derivative."""

    def __init__(self):
        super().__init__()
        self.steps = nn.GRU(2, 4, batch_first=True)

    def forward(self, features):
        return self.steps(features.reshape(len(features), 2, 2))[0][:, -1]


class Centred(nn.Module):
    """Its mean is no buffer, so it stays on the CPU when the module moves."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)
        self.mean = torch.zeros(4)

    def forward(self, features):
        return self.net(features - self.mean)


def plain():
    return nn.Linear(4, 4)


def federation(first_bottom):
    torch.manual_seed(0)
    features = [torch.randn(200, 4), torch.randn(200, 4)]
    bottoms = [first_bottom(), plain()]
    return bottoms, nn.Linear(8, 2), features, features[0][:, 0] > 0


def evasion(*model):
    threat = Threat(corrupt=1, reach="features", queries=8)
    attack = WhiteBox(steps=2)
    return audit(*model, training_features=model[2], threat=threat, attack=attack, rounds=2, pool=4)


def features(*model):
    attacks = {"inversion": Inversion(steps=2)}
    return audit_inference(*model, secret="features", known_rows=50, epochs=1, attacks=attacks)


def gradients(*model):
    return audit_leakage(*model, images=4, batch_size=4, rounds=1, inversion=Solve(steps=2))


def whole(*model):
    threat = {"trusted": [2], "queries": 4}
    return audit_federation(
        *model, threat=threat, checks=["evasion"], betas=[], pool=10, fixes=False
    )


@pytest.mark.parametrize("call", [evasion, features, gradients, whole])
def test_auto_takes_the_card(call, card):
    model = federation(plain)
    with card():
        assert call(*model).device.startswith("cuda")
    assert model[1].weight.device.type == "cpu"


@pytest.mark.parametrize("call", [evasion, features, gradients])
def test_a_recurrent_bottom_runs_on_the_card(call, card):
    with card():
        assert call(*federation(Recurrent)).device.startswith("cuda")


@pytest.mark.parametrize("call", [evasion, features, gradients, whole])
def test_auto_takes_the_cpu_for_a_bottom_that_cannot_move(call, card):
    with card(raises=True):
        assert call(*federation(Centred)).device == "cpu"


def test_auto_takes_the_cpu_for_a_top_that_cannot_move(card):
    bottoms, top, shares, labels = federation(plain)
    with card(raises=True):
        record = audit(
            bottoms,
            lambda joined: top(joined).softmax(1),
            shares,
            labels,
            threat=Threat(corrupt=1, queries=22),
            rounds=2,
            pool=4,
        )
    assert record.device == "cpu"


class Stuck(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottoms = nn.ModuleList([nn.Sequential(nn.Flatten(), nn.Linear(32, 4), Centred())] * 2)
        self.top = nn.Linear(8, 10)


def test_the_command_takes_the_cpu_or_advises_it(run, card):
    job = (
        "study=inference dataset.clients=2 dataset.samples=200 label_attack=[clusters] plots=false"
    )
    model = f"model=architecture model.network._target_={__name__}.Stuck model.epochs=1"
    overrides = f"{job} {model}".split()
    with card(raises=True):
        assert run(*overrides).device == "cpu"
        with pytest.raises(UserError, match="Use device=cpu"):
            run(*overrides, "device=cuda")
