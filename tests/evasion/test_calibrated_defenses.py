"""The defences that calibrate on training embeddings, against values known in closed form."""

import pytest
import torch
from scipy.stats import norm
from torch import nn

from vfl_repro.evasion import ManifoldProjection, Smoothing
from vfl_repro.evasion.top import Inputs, Queries, Top
from vfl_repro.support.runtime import seeded


def deployed(server, top, training):
    server.deploy(top, lambda: training, torch.Generator().manual_seed(0))
    return server


def queries(server, rows):
    inputs = Inputs(server.top, rows, torch.arange(0))
    return Queries(inputs, torch.arange(len(rows)), rows[:, None, :0])


@pytest.mark.parametrize(("sigma", "votes"), [(0.5, 10), (2.0, 40)])
def test_smoothing_votes_as_a_binomial_of_the_gaussian_tail(sigma, votes):
    with seeded(0):
        training = 5 + 3 * torch.randn(4000, 1)
    server = deployed(Smoothing(sigma, votes), Top(nn.Identity()), training)
    one_deviation_inside = queries(server, torch.full((4000, 1), 3 * sigma))
    shares = server.reply(one_deviation_inside).exp()[:, 1]
    expected = norm.cdf(1)

    assert float(shares.mean()) == pytest.approx(expected, abs=0.01)
    assert float(shares.var()) == pytest.approx(expected * (1 - expected) / votes, rel=0.15)
    # A white-box attack differentiates a single vote.
    single = server.scores(one_deviation_inside).argmax(1).float()
    assert float(single.mean()) == pytest.approx(expected, abs=0.02)


def test_manifold_projection_keeps_clean_embeddings_and_removes_what_leaves_their_plane():
    with seeded(0):
        basis = torch.linalg.qr(torch.randn(12, 12)).Q
        on_plane = 50 + 20 * torch.randn(1100, 2) @ basis[:2]
        away = 2 * torch.randn(100, 10) @ basis[2:]
    training = on_plane[:1000]
    clean = on_plane[1000:]
    server = deployed(ManifoldProjection(width=2, steps=300), Top(nn.Identity()), training)

    def error(rows):
        """The top passes its input on as logits, so scores give it back up to a constant."""
        change = server.reply(queries(server, rows)) - clean
        return float((change - change.mean(1, keepdim=True)).norm())

    assert error(clean) < 0.05 * float((clean - 50).norm())
    assert error(clean + away) < 0.5 * float(away.norm())


class Damped(ManifoldProjection):
    def __init__(self, gain):
        super().__init__(steps=1)
        self.gain = gain

    def _fit(self, clean):
        return {name: self.gain * array for name, array in super()._fit(clean).items()}


def test_a_subclass_s_autoencoder_follows_its_own_settings(empty_home):
    training = torch.eye(4)
    top = Top(nn.Identity())
    servers = [ManifoldProjection(steps=1), Damped(0), Damped(1)]
    ours, silenced, unchanged = (
        deployed(s, top, training).reply(queries(s, training)) for s in servers
    )
    assert torch.equal(ours, unchanged)
    assert not torch.equal(ours, silenced)
