"""Every study, attack, defence and inversion in conf/ runs on CUDA, at a tiny size."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

CONF = Path(__file__).parents[2] / "conf"
TABLE = "dataset=table dataset.path=table.csv dataset.label=y dataset.clients=3"
TRAINING = f"{TABLE} model.epochs=1"
TILES = "study=leakage model.channels=[4,4] images=4 batch_size=2 rounds=6 peer=false"
SHARES = f"study=leakage {TABLE} model=small images=4 batch_size=2 rounds=6 peer=false"
LABELS = f"study=inference {TRAINING} secret=labels"
FEATURES = f"study=inference {TRAINING} secret=features scored_rows=8"
# What keeps a study short, beyond a small table and one epoch.
SHORT = {
    # Its other checks run the studies of features and gradients, at a length that it sets itself.
    "audit": "checks=[evasion,labels] threat.trusted=[1,2] pool=10 threat.queries=4 betas=[]"
    " fixes=false",
    "backdoor": "model.epochs=2 rate=0.05 steps=2",
    "evasion": "rounds=2 pool=4 threat.corrupt=1 threat.queries=22",
    "inference": "label_attack=[norm]",
}
# Settings that count iterations, in whichever part has them.
ITERATIONS = ("steps", "turns", "restarts", "votes")


def options(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def read(group, option):
    """An option's settings, with those of the options that it builds on."""
    settings = yaml.safe_load((CONF / group / f"{option}.yaml").read_text())
    for parent in settings.get("defaults", []):
        if parent in options(group):
            settings = read(group, parent) | settings
    return settings


def few_iterations(prefix, settings):
    return " ".join(f"{prefix}.{key}=2" for key in ITERATIONS if key in settings)


def choose(group, option):
    return f"{group}={option} {few_iterations(group, read(group, option))}"


def choose_all(group):
    """For a group that takes a list, where each option holds attacks by name."""
    overrides = [f"{group}=[{','.join(options(group))}]"]
    for option in options(group):
        for name, settings in read(group, option).items():
            overrides.append(few_iterations(f"{group}.{name}", settings))
    return " ".join(overrides)


def tiny(study):
    if study == "leakage":
        return f"{TILES} inversion.steps=2"
    return f"study={study} {TRAINING} {SHORT.get(study, '')}"


def computes_with_torch(study):
    defaults = read("study", study).get("defaults", [])
    return any("/dataset" in entry for entry in defaults)


def defense_jobs():
    """Each defence in the study whose package defines it."""
    for option in options("defense"):
        settings = read("defense", option)
        if "_target_" not in settings or option == "robust_leaves":  # trees run on the CPU
            continue
        study = settings["_target_"].split(".")[1]
        required = "defense.parties=[1]" if option == "drop" else ""
        yield f"defense={option}", f"{tiny(study)} {choose('defense', option)} {required}"


def jobs():
    for study in filter(computes_with_torch, options("study")):
        yield f"study={study}", tiny(study)
    for option in options("attack"):
        yield f"attack={option}", f"{tiny('evasion')} {choose('attack', option)}"
    yield "label_attacks", f"{LABELS} model=summed {choose_all('label_attack')}"
    yield "feature_attacks", f"{FEATURES} {choose_all('feature_attack')}"
    for option in options("inversion"):
        source = SHARES if option == "tableak" else TILES
        yield f"inversion={option}", f"{source} {choose('inversion', option)}"
    yield from defense_jobs()
    yield "shares", f"{SHARES} inversion.steps=2"
    yield "horizontal", f"{TILES} federation=horizontal federation.workers=2 inversion.steps=2"
    yield "certificates", f"{tiny('evasion')} certify=true bracket=2 cross_check=[square]"
    yield "features_reach", f"{tiny('evasion')} threat.reach=features attack=corner"
    yield "export", f"{tiny('evasion')} export=model evidence=evidence"


JOBS = dict(jobs())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)).round(3), columns=list("abc"))
    table["town"] = rng.choice(["north", "south"], len(table))
    table["y"] = np.where(table["a"] + table["c"] > 0, "late", "paid")
    table.to_csv(folder / "table.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def own_cache(folder, monkeypatch):
    """What other tests have stored would spare the card its work."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("VFL_REPRO_HOME", str(folder / "home"))


@pytest.mark.usefixtures("short_loops")
@pytest.mark.parametrize("name", JOBS)
def test_it_runs_on_the_card(name, run, card):
    with card():
        record = run(*JOBS[name].split(), "device=cuda", "plots=false")
    assert record.device.startswith("cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real card")
@pytest.mark.parametrize("name", JOBS)
def test_it_repeats_itself_on_a_real_card(name, run, tmp_path, monkeypatch):
    def metrics(home):
        monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / home))
        record = run(*JOBS[name].split(), "device=cuda", "plots=false")
        return {key: value for key, value in record.metrics.items() if "seconds" not in key}

    assert metrics("first") == metrics("second")
