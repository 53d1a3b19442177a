from contextlib import contextmanager

import pytest
import torch

from tests.cuda.pretend_cuda import PretendCuda


@pytest.fixture
def short_loops(monkeypatch, hasty_solver):
    """What a loop asks of the card, it asks in its first rounds."""
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 2)
    monkeypatch.setattr("vfl_repro.evasion.certificates.bounds.STEPS", 2)
    monkeypatch.setattr("vfl_repro.evasion.certificates.branching.MAX_SPLITS", 2)
    monkeypatch.setattr("vfl_repro.auditing.ranking.HALVINGS", 2)
    monkeypatch.setattr("vfl_repro.auditing.ranking.SEARCH_QUERIES", 10)
    monkeypatch.setattr("vfl_repro.inference.features.attacks.PATIENCE", 1)
    monkeypatch.setattr("vfl_repro.inference.labels.attacks.HEAD_STEPS", 2)


@pytest.fixture
def card():
    """A context in which device=cuda works: on the real card, or else on a pretend one."""

    @contextmanager
    def card(raises=False):
        if torch.cuda.is_available():
            yield
            return
        with PretendCuda(raises) as pretend:
            yield
        assert pretend.kernels, "nothing was computed on the card"
        assert raises or not pretend.faults, "\n".join(pretend.faults)

    return card
