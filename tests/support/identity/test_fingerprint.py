import importlib
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from vfl_repro.models.winograd import SmallMapConv
from vfl_repro.support.fingerprint import identify


@dataclass(slots=True)
class Slotted:
    step: object


def closure(step):
    return lambda x: x + step


HOLDERS = {
    "slots": Slotted,
    "closure": closure,
    "partial": lambda value: partial(torch.add, other=value),
    "set": lambda value: {"a", value},
    "bfloat16": lambda value: torch.tensor(value).bfloat16(),
    "generator": np.random.default_rng,
    "layer setting": nn.LeakyReLU,
    "frozen weight": lambda value: nn.PReLU().requires_grad_(value == 1),
    "mode": lambda value: nn.Dropout().train(value == 1),
    "ufunc": lambda value: Slotted([np.tanh, np.exp][value - 1]),
    "torch function": lambda value: Slotted([torch.tanh, nn.functional.relu][value - 1]),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_state_counts_wherever_it_is_kept(make):
    assert None is not identify(make(1)) == identify(make(1)) != identify(make(2)) is not None


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(print),
    "before forward": lambda layer: layer.register_forward_pre_hook(print),
    "backward": lambda layer: layer.register_full_backward_hook(print),
    "before backward": lambda layer: layer.register_full_backward_pre_hook(print),
    "state": lambda layer: layer.register_load_state_dict_post_hook(print),
    "weight": lambda layer: layer.weight.register_hook(print),
    "accumulated": lambda layer: layer.weight.register_post_accumulate_grad_hook(print),
    "global": lambda _: nn.modules.module.register_module_forward_hook(print),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_module_has_no_identity_while_it_has_a_hook(register):
    layer = nn.PReLU()
    before = identify(layer)
    with register(layer):
        assert identify(layer) is None
    assert identify(layer) == before is not None


@pytest.mark.parametrize("form", [str, Path, lambda path: {"files": [str(path)]}])
@pytest.mark.parametrize("named", ["folder", "folder/inner/value.txt"])
def test_a_file_or_folder_that_a_setting_names_counts_by_content(form, named, tmp_path):
    file = tmp_path / "folder/inner/value.txt"
    file.parent.mkdir(parents=True)

    def holding(text):
        file.write_text(text)
        return identify(Slotted(form(tmp_path / named)))

    assert None is not holding("1") == holding("1") != holding("2")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_FILES"])
def test_what_is_too_large_to_hash_has_no_identity(limit, tmp_path, monkeypatch):
    (tmp_path / "value.txt").write_text("12")
    assert identify(Slotted(tmp_path))
    monkeypatch.setattr(f"vfl_repro.support.identity.{limit}", 1)
    assert identify(Slotted(tmp_path)) is None


def test_what_hides_its_state_has_no_identity():
    in_a_notebook = {"__name__": "a_notebook"}
    exec("class Attack: pass", in_a_notebook)
    for thing in (Slotted(threading.Lock()), in_a_notebook["Attack"]()):
        assert identify(thing) is None


def test_a_kernel_s_own_cache_is_no_part_of_its_identity():
    layer = SmallMapConv(2, 2).requires_grad_(False)
    before = identify(layer)
    layer(torch.ones(1, 2, 4, 4))
    assert identify(layer) == before


@pytest.mark.parametrize(
    "use",
    [
        "from kit.helper import STEP\ndef step(): return STEP",
        "import kit.helper\ndef step(): return kit.helper.STEP",
        "def step():\n    from . import helper\n    return helper.STEP",
        "import importlib\ndef step(): return importlib.import_module('kit.helper').STEP",
    ],
)
def test_the_user_s_imports_are_followed(use, plug_in):
    def identity(step):
        plug_in(kit__main=use, kit__helper=f"STEP = {step}")
        return identify(importlib.import_module("kit.main").step)

    assert None is not identity(1) == identity("1  # a remark") != identity(2)


def test_an_import_that_cannot_be_followed_has_no_identity(plug_in):
    plug_in(mine="import importlib\ndef step(name): return importlib.import_module(name)")
    assert identify(importlib.import_module("mine").step) is None


def test_code_counts_as_it_runs_and_not_as_its_file_now_reads(plug_in, tmp_path):
    plug_in(mine="STEP = 1\ndef step(): return STEP")
    mine = importlib.import_module("mine")
    first = identify(mine.step)
    (tmp_path / "plug_ins" / "mine.py").write_text("STEP = 1\ndef step(): return -STEP")
    assert identify(mine.step) == first
    second = identify(importlib.reload(mine).step)
    mine.STEP = 5
    assert len({first, second, identify(mine.step)}) == 3
