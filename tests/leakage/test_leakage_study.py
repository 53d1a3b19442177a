import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests import soak
from vfl_repro import audit_federation
from vfl_repro.errors import UserError
from vfl_repro.leakage.defenses import ClippedNoise
from vfl_repro.leakage.solve import Solve
from vfl_repro.records.doubts import NO_SIGNAL, doubts_of
from vfl_repro.records.record import read_record

SMALL = ("study=leakage", "images=8", "batch_size=4", "model.channels=[16,64]", "plots=false")


def folder_of(path, sizes):
    generator = np.random.default_rng(0)
    for number, size in enumerate(sizes):
        (path / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 256, (*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path / f"class{number % 2}" / f"{number}.png")
    return "dataset=image_folder", f"dataset.path={path}"


def test_a_run_writes_its_record_and_repeats(run, tmp_path):
    command = (*SMALL, "federation=horizontal", "inversion.steps=120")
    record = run(*command, "plots=true", folder=tmp_path)
    assert record.metrics["psnr"] > 40
    assert record.metrics["psnr_min"] == pytest.approx(record.tables["images"]["psnr"].min())
    assert record.metrics["rounds_observed"] == len(record.rounds)
    assert record.tables["timeline"]["psnr"].iloc[-1] == pytest.approx(record.metrics["psnr"])
    assert "not the CAFE paper's" in " ".join(record.notes)
    assert set(read_record(tmp_path).images) == {"first", "worst"}
    assert (tmp_path / "report.html").read_text().count("<img") == 4
    again = run(*command)
    assert again.rounds.equals(record.rounds)
    assert again.tables["images"].equals(record.tables["images"])


def test_a_defence_is_scored_by_leakage_and_accuracy(run):
    command = (*SMALL, "federation=horizontal", "inversion=cafe", "rounds=2", "accuracy_rounds=40")
    mild = run(*command, "defense=pruning", "defense.share=0.5").metrics
    total = run(*command, "defense=pruning", "defense.share=1").metrics
    assert mild["defended_accuracy"] > 0.5 > 0.2 > total["defended_accuracy"]
    trained = run(*command, "defense=pruning", "defense.share=0.5", "trained_rounds=40").metrics
    assert trained["test_accuracy"] == mild["defended_accuracy"] > mild["test_accuracy"]


@pytest.mark.parametrize(
    "model", [("model.channels=[4,4]", "inversion=cafe"), ("model=small", "inversion.steps=1")]
)
@pytest.mark.usefixtures("hasty_solver")
def test_a_trained_model_is_cached_by_all_that_it_depends_on(run, empty_home, model):
    def stored_after(*overrides):
        short = ("study=leakage", "images=4", "rounds=2", "trained_rounds=2", "plots=false")
        run(*short, *model, "batch_size=2", *overrides)
        return len(list(empty_home.glob("leakage_models/*.safetensors")))

    assert stored_after() == 1
    assert stored_after("batch_size=4", "labels_given=true") == 1
    assert stored_after("defense=pruning") == 2


@pytest.mark.parametrize(
    "obstacle", ["defense=clipped_noise defense.sigma=1 rounds=30", "rounds=2"]
)
def test_where_solve_fails_its_scores_are_withheld(run, obstacle):
    record = run(*SMALL, "inversion.steps=1", *obstacle.split())
    (doubt,) = doubts_of(record)
    assert doubt.kind == NO_SIGNAL
    assert [record.metrics[name] for name in ("psnr", "psnr_min", "exact_share")] == [None] * 3
    assert record.metrics["attack_psnr"] == pytest.approx(record.tables["images"]["psnr"].mean())
    assert record.metrics["attack_psnr"] < 20


def test_a_baseline_keeps_its_low_score(run):
    record = run(*SMALL, "inversion=dlg", "inversion.steps=1")
    assert record.metrics["psnr"] == record.metrics["attack_psnr"] < 20
    assert [(doubt.kind, doubt.metrics) for doubt in doubts_of(record)] == [(NO_SIGNAL, ())]


@pytest.mark.parametrize("obstacle", ["noise", "no linear layer"])
@pytest.mark.usefixtures("hasty_solver")
def test_the_audit_does_not_pass_gradients_on_which_its_attack_failed(monkeypatch, obstacle):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    monkeypatch.setattr("vfl_repro.leakage.checks.Solve", lambda: Solve(steps=1))
    torch.manual_seed(0)
    rows = np.random.default_rng(0).normal(size=(240, 6))
    labels = np.arange(240) % 2
    pooled = nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 1), nn.AdaptiveAvgPool1d(1))
    is_noisy = obstacle == "noise"
    record = audit_federation(
        [nn.Linear(6, 2) if is_noisy else pooled],
        nn.Identity(),
        [rows[:40]],
        labels[:40],
        training_features=[rows[40:]],
        training_labels=labels[40:],
        defense=ClippedNoise(sigma=10) if is_noisy else None,
        checks=["gradients"],
        fixes=False,
        require={"cell_accuracy": "<0.99"},
    )
    assert record.tables["findings"].set_index("id").loc["gradients", "status"] == "not tested"
    assert NO_SIGNAL in [doubt.kind for doubt in doubts_of(record)]
    assert record.metrics["cell_accuracy"] is None
    assert record.metrics["passed"] is False


def test_a_batch_larger_than_the_images_is_refused_without_torch():
    program = """
import sys
from vfl_repro.leakage.study import LeakageStudy
try:
    LeakageStudy(images=8, batch_size=9)
except Exception as error:
    print(error, "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.startswith("batch_size=9 is larger than images=8")
    assert printed.endswith("False\n")


@soak.only
def test_solve_is_exact_on_real_cifar_with_the_papers_network(run, shared_data):
    data = "dataset=cifar10", f"dataset.path={shared_data / 'cifar10' / 'cifar10_subset.npz'}"
    metrics = run("study=leakage", *data, "images=4", "batch_size=2", "plots=false").metrics
    assert metrics["exact_share"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("batch_size=9", "larger than images=8"),
        ("images=100000", "has only"),
        ("images=1.5", "whole number"),
        ("federation.workers=3", "cannot share images of 8×8"),
        ("federation.workers=16", "needs 4×4"),
        ("federation=horizontal images=10", "cannot share images=10"),
        ("rounds=1", "Too few rounds"),
        ("rounds=0", "rounds=0"),
        ("model.channels=[65536,65536]", "GB of memory"),
        ("model.channels=[]", "list of sizes"),
        ("learning_rate=-1", "learning_rate"),
        ("optimizer=adamw", "Did you mean 'adam'"),
        ("labels_given=maybe", "true or false"),
        ("inversion=cafe inversion.distance=l2", "squared, cosine"),
        ("defense=smoothing", "does not work with study=leakage"),
        ("learning_rate=1e6", "Training diverged"),
    ],
)
def test_mistakes_are_named(run, overrides, message):
    command = [item for item in SMALL if not ("model=" in overrides and "model." in item)]
    with pytest.raises(UserError, match=message):
        run(*command, *overrides.split())


def test_a_plain_folder_works_without_test_images(run, tmp_path):
    data = folder_of(tmp_path, [(8, 16)] * 8)
    record = run(*SMALL, *data, "inversion=dlg", "inversion.steps=2")
    assert record.images["worst"].shape == (68, 8 * 66, 3)
    assert "test_accuracy" not in record.metrics
    with pytest.raises(UserError, match="needs test images"):
        run(*SMALL, *data, "accuracy_rounds=5")


def test_mixed_sizes_and_unreadable_files_are_named(run, tmp_path):
    with pytest.raises(UserError, match=r"7\.png"):
        run(*SMALL, *folder_of(tmp_path / "mixed", [(8, 8)] * 7 + [(8, 12)]))
    data = folder_of(tmp_path / "broken", [(8, 8)] * 8)
    (tmp_path / "broken" / "class0" / "2.png").write_bytes(b"not an image")
    with pytest.raises(UserError, match=r"2\.png"):
        run(*SMALL, *data)
