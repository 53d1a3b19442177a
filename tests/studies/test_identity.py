"""A result follows from today's settings, data, weights and code, whatever ran before."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_model

from tests import soak
from vfl_repro.studies.configs import compose
from vfl_repro.studies.runner import reasons_to_redo
from vfl_repro.support.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("empty_home", "brief_attacks")

PARTS = '''
import os

import torch
from torch import nn

from helper import STEP
from vfl_repro.evasion import Attack

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottoms = nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 3)])
        self.top = nn.Linear(6, 2)

class Push(Attack):
    """{remark}"""

    def run(self, oracle, generator):  # {remark}
        if len(oracle.embeddings) > 1:  # more than the probe, which the test makes that small
            os.environ["ATTACKED"] = "yes"
        points = torch.full_like(oracle.embeddings, STEP * {line})
        oracle.query(oracle.active(), points.unsqueeze(1))
        return points
'''
# What each input is called when a job is redone. The others do not matter.
INPUTS = {"setting": "settings", "cell": "data", "weight": "model", "line": "attack"}
INPUTS |= {"imported line": "attack", "remark": None, "file date": None, "threads": None}


@pytest.mark.parametrize("amount", [1, *soak.also(6)])
@pytest.mark.parametrize("changed", INPUTS)
def test_one_change_is_a_miss_and_no_change_that_matters_is_a_hit(
    run, composed, plug_in, tmp_path, monkeypatch, changed, amount
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vfl_repro.evasion.rounds.attacker.ATTACKED_AGAIN", 1)

    def job(change):
        """Why the job would be redone, and whether running it anyway misses the store."""
        by = {name: amount * (name == change) for name in INPUTS}
        cells = np.random.default_rng(0).integers(10, 90, (40, 4))
        cells[:, amount % 4] += by["cell"] * (np.arange(40) == amount)
        pd.DataFrame(cells, columns=list("abcd")).assign(y=[0, 1] * 20).to_csv("t.csv", index=False)
        os.utime("t.csv", (by["file date"], by["file date"]))
        source = PARTS.format(remark=by["remark"], line=1 - by["line"] / 10)
        plug_in(parts=source, helper=f"STEP = {1 - by['imported line'] / 10}")
        torch.manual_seed(0)
        net = __import__("parts").Net().requires_grad_(False)
        net.top.weight[0, amount % 6] += by["weight"] / 1000
        save_model(net, "net.safetensors")
        overrides = ["dataset=table", "dataset.path=t.csv", "dataset.label=y", "dataset.clients=2"]
        overrides += ["model=own", "model.network._target_=parts.Net", "plots=false", "rounds=2"]
        overrides += ["model.weights=net.safetensors", "attack=sign_hunter"]
        overrides += ["attack._target_=parts.Push", f"threat.beta={1 + by['setting']}"]
        overrides += ["threads=1"] if by["threads"] else []
        reasons = reasons_to_redo(composed(["logger=none", *overrides])[0], tmp_path / "run")
        monkeypatch.setenv("ATTACKED", "no")
        run(*overrides, folder=tmp_path / "run")
        return reasons, os.environ["ATTACKED"] == "yes"

    assert job(None) == (None, True)
    reasons, attacked = job(changed)
    assert bool(reasons) == bool(INPUTS[changed])
    # A cell of a validation row reaches no outcome of a model that is already trained.
    assert attacked == bool(reasons) or changed == "cell"
    assert not reasons or any(INPUTS[changed] in reason for reason in reasons)
    assert job(changed) == ([], False)


def test_a_dataset_s_own_checksum_is_not_trusted(run, plug_in, tmp_path):
    source = """
        from dataclasses import replace
        from vfl_repro.data import Digits

        class Mine(Digits):
            def load(self):
                data = super().load()
                data.test.labels[0] = {label}
                return replace(data, checksum="always the same")
    """
    job = ["dataset._target_=mine.Mine", "rounds=1", "threat.queries=22", "model.epochs=1"]
    plug_in(mine=source.format(label=1))
    run(*job, "plots=false", folder=tmp_path)
    plug_in(mine=source.format(label=2))
    assert reasons_to_redo(compose(job)[0], tmp_path) == ["its data changed"]


def test_weights_follow_a_model_s_own_settings_and_code(run, plug_in):
    source = """
        from vfl_repro.models import SmallModel

        class Scaled(SmallModel):
            def __init__(self, gain, **settings):
                super().__init__(**settings)
                self.gain = gain

            def build(self, data):
                federation = super().build(data)
                for parameter in federation.parameters():
                    parameter.data *= self.gain * {factor}
                return federation
    """

    def accuracy(gain, factor):
        plug_in(mine=source.format(factor=factor))
        job = ["model._target_=mine.Scaled", f"+model.gain={gain}", "model.epochs=3", "rounds=1"]
        return run(*job, "threat.queries=22", "plots=false").metrics["clean_accuracy"]

    assert accuracy(1, 1) > 0.5
    assert max(accuracy(0, 1), accuracy(1, 0)) < 0.2  # a network of zeros cannot learn


LEAKAGE = ["study=leakage", "images=8", "batch_size=4", "inversion=cafe", "rounds=6", "plots=false"]
LEAKAGE += ["model.channels=[8,8]", "federation=horizontal", "+defense._target_=mine.Scaling"]
DEFENSE = """
    import os

    from vfl_repro.leakage.defenses import GradientDefense

    class Scaling(GradientDefense):
        rounds = 0

        def protect(self, gradients, generator):
            self.rounds += 1
            assert self.rounds != int(os.environ.get("CRASH", 0))
            return {{name: {factor} * value for name, value in gradients.items()}}
"""


def test_weights_follow_a_gradient_defence_s_code(run, plug_in):
    def accuracy(factor):
        plug_in(mine=DEFENSE.format(factor=factor))
        return run(*LEAKAGE, "accuracy_rounds=60").metrics["defended_accuracy"]

    assert accuracy(1) > 0.3
    assert accuracy(0) < 0.2


@pytest.mark.parametrize(("factor", "continues"), [(1, True), (0, False)])
def test_a_checkpoint_follows_the_code(factor, continues, run, plug_in, monkeypatch, caplog):
    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setenv("CRASH", "4")
    plug_in(mine=DEFENSE.format(factor=1))
    with pytest.raises(AssertionError):
        run(*LEAKAGE, "learning_rate=0.5")
    monkeypatch.delenv("CRASH")
    plug_in(mine=DEFENSE.format(factor=factor))
    rerun = run(*LEAKAGE, "learning_rate=0.5").rounds
    assert ("Continuing" in caplog.text) == continues
    assert rerun.equals(run(*LEAKAGE, "learning_rate=0.5").rounds)
