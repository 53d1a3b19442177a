import os
import signal
import sys

import numpy as np
import pytest
import torch

from vfl_repro import UserError
from vfl_repro.federation.training import fit
from vfl_repro.support.runtime import choose_device, full_precision, seeded

MATMUL = torch.backends.cuda.matmul


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(MATMUL, "allow_tf32", True),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    ],
)
def test_products_are_exact_whatever_the_user_chose_and_the_choice_survives(choose):
    try:
        choose()
        with torch.autocast("cpu"), full_precision():
            assert (MATMUL.fp32_precision, MATMUL.allow_tf32) == ("ieee", False)
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
        assert MATMUL.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real card")
@pytest.mark.parametrize(
    ("operation", "shape"), [(torch.matmul, (512, 512)), (torch.conv2d, (64, 64, 8, 8))]
)
def test_a_real_card_computes_without_tf32(operation, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).cuda()
    exact = operation(values.double(), values.double())
    try:
        torch.set_float32_matmul_precision("high")
        with torch.autocast("cuda"), full_precision():
            error = (operation(values, values) - exact).norm() / exact.norm()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error < 1e-5  # TF32 keeps 10 bits


@pytest.mark.parametrize("seed", [0, np.int64(7), 2**63 + 5])
def test_seeded_draws_as_manual_seed_does_and_restores_the_state(seed):
    device = choose_device()
    torch.manual_seed(seed)
    first = torch.rand(3, device=device)
    second = torch.rand(3, device=device)
    torch.manual_seed(seed)
    torch.rand(3, device=device)
    with seeded(seed):
        assert torch.equal(torch.rand(3, device=device), first)
        torch.rand(9, device=device)
    assert torch.equal(torch.rand(3, device=device), second)


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_a_driver_that_is_too_old_leaves_the_cpu_usable(run, monkeypatch, empty_home, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    short = "dataset.samples=200 model.epochs=1 rounds=1 pool=4 threat.queries=22 plots=false"
    assert run(*short.split(), f"device={device}").device == "cpu"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a card that fails")
def test_a_card_that_fails_under_auto_is_answered_with_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(UserError, match=r"Use device=cpu\.$"):
        choose_device("auto")


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize("when", [0, 2])
def test_a_terminated_training_exits_with_a_failure(when):
    def step(number):
        if number == when:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        fit(step, range(3))
    assert stop.value.code == 143
