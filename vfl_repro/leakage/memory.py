"""Refusing a run that cannot fit, before it allocates anything.

`solve` keeps about 4·N·D bytes for each epoch of its window, for D features over all workers (8,192
on CIFAR). `solve` and `cafe` also keep N×N matrices. The estimate leaves out the 2 GB that `solve`
may take against a defence or a trained model.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.network import ImageArchitecture, build_federation, device_of
from vfl_repro.leakage.server import Setting

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Copies held at once: weights, gradients, optimiser state and their second-order counterparts.
WEIGHT_COPIES = 8
ACTIVATION_COPIES = 12


def check_run(
    architecture: ImageArchitecture,
    inversion: Inversion,
    setting: Setting,
    rounds: int,
    device: torch.device,
) -> int:
    """Run the inversion's own checks, and return an estimate of the bytes that the run needs."""
    with torch.device("meta"):
        model = build_federation(architecture, setting)
    return check_model(model, inversion, setting, rounds=rounds, device=device)


@torch.no_grad()
def check_model(
    model: Federation, inversion: Inversion, setting: Setting, rounds: int, device: torch.device
) -> int:
    """As `check_run`, for a model that is already built."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    needed = 4 * (WEIGHT_COPIES * weights + ACTIVATION_COPIES * _activations(model, setting))
    needed += inversion.check(setting.public(), model, rounds)
    limit = memory_of(device)
    if needed > limit:
        raise UserError(
            f"This run needs about {needed / 2**30:,.1f} GB of memory, and {device} has "
            f"{limit / 2**30:,.1f} GB. Lower images or batch_size, or use smaller images."
        )
    return needed


def _activations(model: Federation, setting: Setting) -> int:
    """How many values the layers put out for one batch."""
    sizes: list[int] = []

    def count(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())

    with ExitStack() as hooks:
        for module in model.modules():
            if not list(module.children()) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(count))
        batch = torch.zeros(setting.batch_size, *setting.shape, device=device_of(model))
        model(setting.layout.split(batch))
    return sum(sizes)


def memory_of(device: torch.device) -> float:
    """In bytes: the GPU's, or the lesser of the machine's and the container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [float("inf")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in map(Path, CGROUP_LIMITS):
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)
