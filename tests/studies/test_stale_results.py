"""Nothing stored is used once a user's code computes something else, whatever the cause."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from vfl_repro import UserError, audit_federation
from vfl_repro.auditing.target import Target
from vfl_repro.studies.job import Job
from vfl_repro.studies.runner import reasons_to_redo, run_job
from vfl_repro.support import reads
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.progress import OutOfTimeError

pytestmark = pytest.mark.usefixtures("empty_home", "brief_attacks")

PARTS = """
import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from vfl_repro.bandits import Bandit
from vfl_repro.evasion import Attack, Server
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.records.declaration import Study
from vfl_repro.records.record import Record

def hidden():
    return float(os.getenv("HIDDEN") or Path("hidden" + ".txt").read_text())

class Stubborn(Bandit):
    def choose(self):
        return int(hidden())

class Push(Attack):
    def run(self, oracle, generator):
        points = torch.zeros_like(oracle.embeddings)
        for sign in (1, -1):
            samples = oracle.active()
            points[samples] = sign * hidden()
            if len(samples):
                oracle.query(samples, points[samples].unsqueeze(1))
        return points

class Capped(Server):
    def scores(self, queries):
        return self.top(queries.rows() * hidden())

class Muting(TrainingDefense):
    def protect_gradient(self, gradient, labels, client, generator):
        return gradient * hidden()

class Scaling(GradientDefense):
    def protect(self, gradients, generator):
        return {name: hidden() * value for name, value in gradients.items()}

class Gain(nn.Module):
    def forward(self, values):
        return values * hidden()

class Clip(nn.Module):
    def forward(self, values):
        return values.clamp(-50 - hidden(), 50 + hidden())

class Net(nn.Module):
    def __init__(self, layer="Gain"):
        super().__init__()
        self.bottoms = nn.ModuleList([nn.Identity(), nn.Identity()])
        self.top = nn.Sequential(globals()[layer](), nn.Linear(4, 2, bias=False))

@dataclass(frozen=True)
class Reading(Study):
    name = "reading"
    source: str = ""

    def run(self, subject, context):
        with open("log.txt", "a") as log:
            log.write("ran")
        return Record(self.name, {"value": hidden()}, pd.DataFrame({"round": [1]}))
"""
TABLE = ["dataset=table", "dataset.path=t.csv", "dataset.label=y", "dataset.clients=2"]
OWN = ["model=own", "model.network._target_=parts.Net", "model.weights=w.safetensors"]
ROUNDS = [*TABLE, "rounds=4", "bandit=random", "threat.queries=22", "threat.beta=1"]
ARCHITECTURE = ["model=architecture", "model.network._target_=parts.Net", "model.epochs=2"]
LEAKAGE = ["study=leakage", "images=8", "batch_size=4", "inversion=cafe", "rounds=2"]
LEAKAGE += ["model.channels=[4,4]", "federation=horizontal", "accuracy_rounds=20"]
AUDIT = ["study=audit", *TABLE, "checks=[evasion]", "fixes=false", "betas=[]", "pool=10"]
AUDIT += ["threat.queries=20", "examples=0", "threat.trusted=[1]", "worth=false"]
# Each job, and the part of it that reads the hidden value.
JOBS = {
    "bandit": (["study=simulation", "rounds=5", "bandit=random"], "bandit", "Stubborn"),
    "bandit in evasion": ([*ROUNDS, "model.epochs=2", "threat.corrupt=1"], "bandit", "Stubborn"),
    "attack": ([*ROUNDS, "model.epochs=2", "attack=sign_hunter"], "attack", "Push"),
    "server": ([*ROUNDS, "model.epochs=2"], "+defense", "Capped"),
    "weights": ([*ROUNDS, *OWN], "model.network", "Net"),
    "architecture": ([*ROUNDS, *ARCHITECTURE], "model.network", "Net"),
    "gradient defence": (LEAKAGE, "+defense", "Scaling"),
}


@pytest.fixture(autouse=True)
def users_folder(plug_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plug_in(parts=PARTS)
    values = np.random.default_rng(0).normal(size=(120, 4)).round(4)
    table = pd.DataFrame(values, columns=list("abcd"))
    table.assign(y=(values[:, 0] + values[:, 3] > 0) * 1).to_csv("t.csv", index=False)
    save_file({"top.1.weight": torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 1]])}, "w.safetensors")
    hide(0)


def hide(value):
    Path("hidden.txt").write_text(str(value))


def numbers(record):
    return {name: value for name, value in record.metrics.items() if "seconds" not in name}


@pytest.fixture
def redone(composed):
    """Why a sweep would redo the job in the folder `job`."""
    return lambda job: reasons_to_redo(composed(["logger=none", *job])[0], Path("job"))


@pytest.mark.parametrize(("job", "key", "part"), JOBS.values(), ids=JOBS)
def test_a_job_follows_a_file_that_a_part_reads(job, key, part, run, redone, monkeypatch, caplog):
    job = [*job, f"{key}._target_=parts.{part}", "plots=false"]
    before = run(*job, folder=Path("job"))
    assert redone(job) == []
    hide(1)
    group = key.strip("+").partition(".")[0]
    assert redone(job) == [f"its {group} behaves differently"]
    after = run(*job)
    assert caplog.text.count("computes something else") == 1
    monkeypatch.setenv("VFL_REPRO_HOME", "another_home")
    assert numbers(before) != numbers(after) == numbers(run(*job))


def test_a_finished_job_of_built_in_parts_is_recognised_without_torch(run, fresh_cli):
    job = [*ROUNDS, "model.epochs=1", "plots=false", "logger=none"]
    run(*job, folder=Path("sweep/job"))
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = fresh_cli("-m", *job, "hydra.sweep.dir=sweep", "hydra.sweep.subdir=job", env=env)
    assert "Already finished" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert "torch" not in imported


def test_a_clip_that_no_sample_reaches_is_seen(run, redone):
    job = [*ROUNDS, *OWN, "+model.network.layer=Clip", "plots=false"]
    run(*job, folder=Path("job"))
    hide(1)
    assert redone(job) == ["its model behaves differently"]


def test_trained_weights_follow_a_defence_s_gradients(composed):
    subject = Job(composed([*TABLE, "model.epochs=1"])[0], Path()).subject()

    def first_weights():
        return next(subject.trained([__import__("parts").Muting()]).parameters())

    untrained = first_weights()
    hide(1)
    assert not torch.equal(first_weights(), untrained)


def test_a_study_is_redone_for_what_it_names_and_what_it_reads(composed, monkeypatch):
    config = {"study": {"_target_": "parts.Reading"}, "source": "notes", "plots": False}
    config |= {"seed": 0, "threads": None, "logger": composed(["logger=none"])[0]["logger"]}
    config["config_version"] = 2
    Path("notes").mkdir()

    def after(change):
        run_job(dict(config), Path("job"), {}, [])
        change()
        return reasons_to_redo(dict(config), Path("job"))

    assert after(lambda: Path("log.txt").write_text("only written")) == []
    assert after(Path("notes/new.txt").touch) == ["the code or a file of its source changed"]
    assert after(lambda: hide(1)) == ["the file hidden.txt changed"]
    assert after(lambda: monkeypatch.setenv("HIDDEN", "2")) == [
        "the environment variable HIDDEN changed"
    ]


def test_a_checkpoint_follows_what_was_read():
    checkpoint = Checkpoint(Path("saved.safetensors"))
    with reads.watching(set()):
        checkpoint.save({"state": {"value": torch.tensor(__import__("parts").hidden())}})
    assert checkpoint.load(torch.device("cpu")) == {"state": {"value": 0}}
    hide(1)
    assert checkpoint.load(torch.device("cpu")) == {}


def test_a_sweep_redoes_a_gate_only_on_a_user_s_code(run, redone, monkeypatch):
    monkeypatch.setattr("vfl_repro.auditing.run.Audit._tasks", lambda _: [])
    gate = [*AUDIT, '+require={clean_accuracy:">=0"}', "plots=false"]
    hide(1)
    run(*gate, *OWN, folder=Path("job"))
    assert redone([*gate, *OWN]) == ["a gate reuses no result that rests on your code"]
    run(*gate, "model.epochs=1", folder=Path("job"))
    assert redone([*gate, "model.epochs=1"]) == []


class Weighted(nn.Linear):
    def forward(self, values):
        weight = float(os.environ["PARTNER_WEIGHT"])
        return super().forward(torch.cat([values[:, :2], weight * values[:, 2:]], 1))


def audited(bottoms, top, rows, labels, threat=(), **settings):
    return audit_federation(
        bottoms,
        top,
        {name: share[:100] for name, share in rows.items()},
        labels[:100],
        training_features={name: share[100:] for name, share in rows.items()},
        training_labels=labels[100:],
        threat={"trusted": ["bank"], **dict(threat)},
        fixes=False,
        worth=False,
        **settings,
    ).metrics


@pytest.fixture
def weighted_audit(monkeypatch):
    """Audits a top that weighs the partner by a variable. `attacks` counts the steps computed."""
    torch.manual_seed(0)
    top = Weighted(4, 2, bias=False)
    top.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, 0, 1, 0]])
    labels = torch.arange(200) % 2
    rows = {name: 2.0 * labels[:, None] - 1 + torch.randn(200, 2) / 10 for name in ("bank", "shop")}
    bottoms = {name: nn.Identity() for name in rows}
    outcomes = Target._outcomes

    def counted(*arguments):
        audit.attacks += 1
        return outcomes(*arguments)

    def audit(weight, **settings):
        audit.attacks = 0
        monkeypatch.setenv("PARTNER_WEIGHT", str(weight))
        threat = {"queries": 20, "reach": "features"}
        settings |= {"checks": ["evasion"], "betas": [], "examples": 0, "pool": 10}
        return audited(bottoms, top, rows, labels, threat, **settings)["robust_accuracy"]

    monkeypatch.setattr(Target, "_outcomes", counted)
    return audit


def test_an_audit_follows_what_the_model_computes(weighted_audit):
    assert weighted_audit(0.01) == weighted_audit(0.01) == 1
    assert weighted_audit.attacks == 0
    assert weighted_audit(5) == 0


def test_a_gate_uses_no_step_of_a_finished_audit(weighted_audit, empty_home):
    weighted_audit(0.01)
    afresh = weighted_audit.attacks
    for _ in range(2):
        weighted_audit(0.01, require={"robust_accuracy": ">0.5"})
        assert weighted_audit.attacks == afresh > 0
    assert not list(empty_home.glob("gates/*"))


def test_a_gate_that_gave_its_verdict_keeps_nothing_though_its_time_ran_out(
    weighted_audit, empty_home, monkeypatch
):
    def too_late(_):
        raise OutOfTimeError

    monkeypatch.setattr("vfl_repro.auditing.run.Audit._rank", too_late)
    assert weighted_audit(0.01, require={"robust_accuracy": ">0.5"}) == 1
    assert not list(empty_home.glob("gates/*"))


def test_a_leak_follows_a_backward_hook(monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 60)

    def noise(module, given, _):
        return (100 * given[0].abs().max() * torch.randn_like(given[0]),)

    torch.manual_seed(0)
    rows = {"bank": torch.randn(400, 4), "shop": torch.randn(400, 12)}
    labels = (rows["shop"][:, :2].sum(1) > 0).long()
    bottoms = {"bank": nn.Linear(4, 8), "shop": nn.Linear(12, 2)}
    top = nn.Sequential(nn.ReLU(), nn.Linear(10, 2))
    with top.register_full_backward_hook(noise):
        noisy = audited(bottoms, top, rows, labels, checks=["labels"])["leak_auc"]
    assert noisy != audited(bottoms, top, rows, labels, checks=["labels"])["leak_auc"] > 0.9


@pytest.mark.parametrize("job", [ROUNDS, AUDIT], ids=["evasion", "audit"])
def test_an_unwritable_export_is_refused_before_the_training(job, run, empty_home):
    with pytest.raises(UserError, match="Cannot write the export"):
        run(*job, "export=t.csv/model")
    assert not (empty_home / "weights").exists()


def test_an_unwritable_output_folder_is_refused_by_its_key(cli):
    result = cli("study=simulation", "hydra.run.dir=t.csv/run", check=False)
    assert result.stderr.startswith("Error: Not a directory: t.csv/run.")
    assert "set hydra.run.dir" in result.stderr


def test_the_budget_stops_the_audited_model_s_training(run, monkeypatch):
    monkeypatch.setattr("vfl_repro.auditing.run.SECONDS_TO_PREPARE", 0)
    with pytest.raises(UserError, match="ran out while the model was training"):
        run(*AUDIT, "minutes=1e-6")
