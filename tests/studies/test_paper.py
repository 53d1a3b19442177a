import re
from itertools import pairwise, product
from pathlib import Path

import pandas as pd
import pytest

from tests import soak
from vfl_repro.analysis.figures import files, result
from vfl_repro.analysis.figures.measures import MEASURES
from vfl_repro.analysis.grouping import flatten
from vfl_repro.analysis.names import STORED_NAMES
from vfl_repro.leakage.study import LeakageStudy
from vfl_repro.records.declaration import built_in_studies
from vfl_repro.studies.configs import CONF, compose
from vfl_repro.studies.paper import figure_plan, figure_specs
from vfl_repro.studies.paper.figure_jobs import _products

ROOT = Path(__file__).resolve().parents[2]
SPECS = figure_specs(compose(["study=paper"])[0]["figure"])
SCALES = {
    name: compose(["study=paper", f"scale={name}"])[0]["scale"]
    for name in ("paper", "reference", "quick")
}


@pytest.fixture(autouse=True)
def composed_quickly(composed, monkeypatch):
    monkeypatch.setattr(figure_plan, "compose", composed)


def spec_of(name):
    (spec,) = (spec for spec in SPECS if spec["name"] == name)
    return spec


def test_all_lists_every_figure():
    files = {path.stem for path in (CONF / "figure").iterdir()} - {"all", "ets", "cafe"}
    assert {spec["name"] for spec in SPECS} == files


@pytest.mark.parametrize("preset", sorted(path.stem for path in (CONF / "experiment").iterdir()))
def test_every_preset_composes(preset, composed):
    config, _ = composed([f"experiment={preset}"])
    assert config != composed([f"study={config['study']}"])[0]


@pytest.fixture(scope="module")
def composed_alike(composed):
    """`compose`, or what it gave for a job with the same options and at least the same keys.

    Whether a job composes depends on those alone. Its values were parsed when it was planned.
    """
    seen = {}

    def composed_alike(overrides):
        keys = {item: item.partition("=")[0] for item in overrides}
        options = frozenset(item for item in keys if (CONF / keys[item]).is_dir() or "${" in item)
        for earlier_keys, earlier in seen.setdefault(options, []):
            if earlier_keys >= set(keys.values()):
                return earlier
        seen[options].append((set(keys.values()), composed(overrides)))
        return composed(overrides)

    return composed_alike


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec["name"])
def test_every_figure_composes_and_measures_what_it_plots_and_claims(
    spec, composed_alike, monkeypatch
):
    monkeypatch.setattr(figure_plan, "compose", composed_alike)
    for name in ("paper", *soak.also("quick")):
        jobs = figure_plan.plan(spec, SCALES[name], {})
        last_of_each_sweep = {job.sweep["run"] + job.sweep["series"]: job for job in jobs}.values()
        measured = set()
        for job in last_of_each_sweep:
            assert job.place(STORED_NAMES)["series"]
            metrics = built_in_studies()[job.composed[0]["study"]].metrics
            known = {*MEASURES, *(metric.name for metric in metrics)}
            assert set(job.sweep["measures"]) <= known
            measured |= set(job.sweep["measures"])
        parts = (*spec["plots"], *spec.get("claims", []))
        assert {part.get("steps_of", part["measure"]) for part in parts} <= measured
    assert figure_plan.reductions(spec, SCALES["paper"], {}) == []
    assert figure_plan.reductions(spec, SCALES["quick"], {})


def test_the_papers_figures_follow_the_authors_and_redraw_every_seed():
    for spec in SPECS:
        if re.match(r"cafe_|ets_(fig|table)", spec["name"]):
            config = figure_plan.plan(spec, SCALES["paper"], {})[-1].composed[0]
            assert config["protocol"] == "authors"
            if config["study"] == "evasion" and spec["name"] != "ets_table1":
                assert config["model"]["seed"] == config["pool_seed"] == config["attack_seed"] == 9
    spec = spec_of("ets_fig6")
    shared = figure_plan.reductions(spec, SCALES["paper"], {"model.seed": "0"})
    assert shared == ["model.seed=0 (paper: redrawn)"]


@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS if "replicates" in spec], ids=lambda spec: spec["name"]
)
def test_a_figure_plans_the_replicates_that_its_claims_need(spec):
    assert spec["replicates"] == (10 if spec["name"].startswith("ets") else 5)
    for scale in ("paper", "reference"):
        last = dict(
            item.split("=", 1) for item in figure_plan.plan(spec, SCALES[scale], {})[-1].overrides
        )
        seed = last["model.seed" if spec["name"] == "ets_table1" else "seed"]
        assert int(seed) + 1 >= spec["replicates"]


def test_overrides_that_make_two_sweeps_alike_give_one_panel():
    spec = spec_of("ets_fig1")
    user = figure_plan.parse("dataset=fashion_mnist threat.goal=targeted bandit=ets seed=0")
    (job,) = figure_plan.plan(spec, SCALES["paper"], user)
    assert job.place(STORED_NAMES)["panel"] == "FashionMNIST, targeted"


def test_overrides_that_make_two_sweeps_overlap_take_each_measure_once():
    spec = spec_of("ets_fig6")
    jobs = figure_plan.plan(spec, SCALES["paper"], {"bandit": "ets", "seed": "0"})
    taken = [measure for job in jobs for measure in job.sweep["measures"]]
    assert taken == spec["sweeps"][0]["measures"]


def test_the_rows_of_the_protocol_figure_add_up_to_the_authors_protocol():
    spec = spec_of("ets_protocol")
    jobs = figure_plan.plan(spec, SCALES["paper"], {"seed": "0"})
    rows = [flatten(job.composed[0]) for job in jobs if "final_asr" in job.sweep["measures"]]
    for row in rows:
        row["threat.range"] = row["threat.range"].replace("auto", "pool")
    changed = [{key for key in a if a[key] != b[key]} - {"protocol"} for a, b in pairwise(rows)]
    assert [len(keys) for keys in changed[:-1]] == [1] * 12
    assert changed[-1] == {"model.batch_size", "model.epochs", "model.select_on"}


@pytest.mark.parametrize("figure", ["cafe_table5", *soak.also("ets_fig6", "ets_fig8")])
def test_a_tiny_figure_is_made_reused_and_redrawn(figure, run, tmp_path):
    common = ["study=paper", f"figure={figure}", "scale=tiny", f"jobs={tmp_path / 'jobs'}"]
    run(*common, folder=tmp_path / "made")
    made = tmp_path / "made" / figure
    assert (made / f"{figure}.pdf").read_bytes().startswith(b"%PDF")
    assert (
        (made / f"{figure}.tex").exists() == (made / f"{figure}.md").exists() == ("table" in figure)
    )
    assert set(pd.read_csv(made / "claims.csv")["verdict"]) == {"not tested"}
    assert pd.read_csv(made / "plotted.csv")["mean"].notna().all()
    assert any(line.startswith("rounds=") for line in result.load(made).reduced)

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("jobs/*/summary.json")}
    run(*common, folder=tmp_path / "again")
    assert all(path.stat().st_mtime_ns == before for path, before in written.items())
    run(*common, f"redraw={tmp_path / 'made'}", folder=tmp_path / "redrawn")
    for other, name in product(("again", "redrawn"), ("plotted.csv", f"{figure}.png")):
        assert (tmp_path / other / figure / name).read_bytes() == (made / name).read_bytes()


@soak.only
def test_a_subfolder_is_redrawn_as_another_run(run, tmp_path):
    stored = ROOT / "outputs/reference"
    run("study=paper", "figure=cafe_table6", f"redraw={stored}", folder=tmp_path)
    found = result.load_scales(tmp_path / "cafe_table6")
    assert set(map(str, found)) == {".", "paper_size"}
    assert found[Path("paper_size")].scale == "paper"
    assert "| paper, with departures |" in (tmp_path / "claims.md").read_text()
    assert "| paper, with" not in (tmp_path / "cafe_table6/claims.md").read_text()


def test_a_dataset_that_cannot_be_had_is_named_and_the_rest_goes_on(run, tmp_path):
    tiny = ["study=paper", "figure=cafe_fig8", "scale=tiny", f"jobs={tmp_path / 'jobs'}"]
    run(*tiny, "overrides='dataset=linnaeus5,digits'", folder=tmp_path)
    figure = result.load(tmp_path / "cafe_fig8")
    assert set(figure.data["panel"]) == {"digits"}
    assert "linnaeus5 could not be had" in figure.missing[0]


@soak.only
def test_a_launcher_runs_a_figures_jobs(run, tmp_path):
    tiny = ["study=paper", "figure=ets_fig8", "scale=tiny", f"jobs={tmp_path / 'jobs'}"]
    run(
        *tiny,
        "overrides='seed=0'",
        "launcher='hydra/launcher=joblib hydra.launcher.n_jobs=1'",
        folder=tmp_path,
    )
    assert "JoblibLauncher" in (tmp_path / "jobs/multirun.yaml").read_text()
    assert not result.load(tmp_path / "ets_fig8").missing
    assert len(list(tmp_path.glob("jobs/*/.hydra"))) == 4


def test_launched_sweeps_cover_exactly_the_waiting_jobs():
    jobs = [(f"a={a}", f"b={b}") for a, b in product("123", "xy")]
    jobs[-1] = ("c=1",)
    sweeps = _products(jobs)
    covered = [
        job for sweep in sweeps for job in product(*([f"{k}={v}" for v in vs] for k, vs in sweep))
    ]
    assert sorted(covered) == sorted(jobs)
    assert len(sweeps) == 3


@pytest.mark.parametrize("figure", ["ets_fig6", "ets_fig8", "cafe_fig8"])
def test_a_dry_run_lists_the_jobs_and_runs_none(figure, run, tmp_path, capsys):
    run(
        "study=paper", f"figure={figure}", "scale=tiny", "dry_run=true", f"jobs={tmp_path / 'jobs'}"
    )
    lines = capsys.readouterr().out.splitlines()
    listed = [line for line in lines if line.startswith(f"{figure}: ")]
    assert len(listed) >= 2
    assert all(line.endswith(" s]") for line in listed)
    assert not (tmp_path / "jobs").exists()


@pytest.mark.parametrize(("rounds", "batches"), [(1, 1), ("null", 2), (50, 2)])
def test_a_dry_run_counts_every_step_of_a_single_batch_attack(
    rounds, batches, run, tmp_path, capsys, monkeypatch
):
    def a_second_a_step(study, *arguments):
        record = real_run(study, *arguments)
        steps = study.inversion.steps * len(record.rounds)
        record.tables["timeline"][["attack_seconds", "worker_seconds"]] = steps, 0
        return record

    real_run = LeakageStudy.run
    monkeypatch.setattr(LeakageStudy, "run", a_second_a_step)
    attack = f"inversion=inverting_gradients inversion.steps=30 rounds={rounds}"
    figure = ["study=paper", "figure=cafe_fig8", "scale=quick", f"jobs={tmp_path / 'jobs'}"]
    run(*figure, "dry_run=true", f"overrides='{attack} dataset=digits images=8 batch_size=4'")
    assert f"[{30 * batches}.0 s]" in capsys.readouterr().out


def test_the_worked_example_declares_a_figure(run_guide, tmp_path):
    guide = tmp_path / "example.md"
    guide.write_text((ROOT / "docs/figures.md").read_text().partition("## Declaring a figure")[2])
    assert len(run_guide(guide)) == 10
    verdicts = pd.read_csv(tmp_path / "outputs/mine/exploring/claims.csv")
    assert verdicts["verdict"].tolist() == ["holds"]


def test_the_list_of_verdicts_follows_from_the_committed_numbers():
    stored = ROOT / "outputs/reference"
    figures = [
        (spec, figure)
        for spec in SPECS
        for figure in result.load_scales(stored / spec["name"]).values()
    ]
    assert (stored / "claims.md").read_text() == files.claims_summary(figures)
