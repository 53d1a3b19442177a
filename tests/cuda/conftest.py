from contextlib import contextmanager

import pytest
import torch

from tests.cuda.pretend_cuda import PretendCuda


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
