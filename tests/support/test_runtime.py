import os
import signal
import sys

import pytest
import torch

from vfl_repro.federation.training import fit
from vfl_repro.support.runtime import full_precision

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


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize("when", [0, 2])
def test_a_terminated_training_exits_with_a_failure(when):
    def step(number):
        if number == when:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        fit(step, range(3))
    assert stop.value.code == 143
