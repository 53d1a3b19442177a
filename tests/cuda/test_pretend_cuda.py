"""The pretend card refuses what a real one does. Where there is a real one, that is checked."""

import pytest
import torch
from torch import nn


def recurrent_gradient(matrix):
    layer = nn.GRU(2, 2).to(matrix.device).eval()
    layer(matrix)[0].sum().backward()


REFUSED = {
    "two devices": lambda matrix: matrix + torch.ones(2),
    "a scalar in a stack": lambda matrix: torch.stack([matrix.sum(), torch.tensor(1.0)]),
    "NumPy": lambda matrix: matrix.numpy(),
    "an index on the card": lambda matrix: torch.ones(2)[matrix[0].long()],
    "an assignment": lambda matrix: matrix.__setitem__([0, 1], torch.ones(2, 2)),
    "the CPU's generator": lambda matrix: matrix.normal_(generator=torch.Generator()),
    "a product of integers": lambda matrix: matrix.long() @ matrix.long(),
    "an RNN's gradient in evaluation mode": recurrent_gradient,
}


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
@pytest.mark.parametrize("name", REFUSED)
def test_the_card_refuses_what_the_cpu_allows(name, card):
    REFUSED[name](torch.ones(2, 2))
    with card(raises=True), pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|cudnn"):
        REFUSED[name](torch.ones(2, 2, device="cuda"))


def test_the_card_takes_scalars_and_indices_from_the_cpu(card):
    with card():
        values = torch.arange(3.0).cuda()[torch.tensor([2, 1])] * torch.tensor(2.0)
        assert values.is_cuda
        assert values.cpu().numpy().tolist() == [4, 2]
