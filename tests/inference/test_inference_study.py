import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from tests import soak
from vfl_repro import UserError, read_record
from vfl_repro.analysis.comparison import Comparison
from vfl_repro.analysis.figures.plots import best_trade_offs
from vfl_repro.api import describe
from vfl_repro.inference import InferenceDefense
from vfl_repro.inference.run import as_defense, default_attacks
from vfl_repro.inference.trial import Tape
from vfl_repro.records.declaration import built_in_studies
from vfl_repro.records.tracking import Tracker
from vfl_repro.studies.configs import CONF, compose
from vfl_repro.studies.job import instantiate
from vfl_repro.studies.runner import is_finished
from vfl_repro.support.checkpoint import Checkpoint

QUICK = ("study=inference", "model.epochs=2", "dataset.clients=2")
FEATURES = (
    *("secret=features", "scored_rows=100", "feature_attack.decoder.steps=25"),
    *("feature_attack.inversion.steps=20", "feature_attack.unsplit.turns=1"),
)
TARGETS = {path.stem: yaml.safe_load(path.read_text()) for path in (CONF / "defense").iterdir()}
OURS = sorted(name for name, one in TARGETS.items() if ".inference." in one.get("_target_", ""))
OTHERS = sorted(TARGETS.keys() - {*OURS, "none", "drop", "pruning", "quantization"})


@pytest.fixture
def table(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(600, 3)), columns=["<b>pay</b>", "age", "debt"])
    frame.insert(1, "town", generator.choice(["Ely", "Rye", "Wells"], 600))
    frame["late"] = np.where(frame["debt"] > 0.7, "yes", "no")
    frame.to_csv(tmp_path / "table.csv", index=False)
    return "dataset=table", f"dataset.path={tmp_path / 'table.csv'}", "dataset.label=late"


def test_records_reports_and_the_dashboard(run, table, tmp_path, monkeypatch):
    logged, keys, records = [], set(), []
    monkeypatch.setattr(Tracker, "log", lambda _, row: logged.append(row))
    cases = [table, ("label_attack=[clusters,completion]",), FEATURES]
    for number, overrides in enumerate(cases):
        folder = tmp_path / str(number)
        run(*QUICK, *overrides, folder=folder)
        records.append(record := read_record(folder))
        page = (folder / "report.html").read_text()
        assert "Leak by epoch" in page
        assert "data:image/png" in page
        assert is_finished(record.config, folder)
        keys |= {f"result/{k}" for k in record.metrics} | {f"images/{k}" for k in record.images}
    board = built_in_studies()["inference"].dashboard()
    panels = (board.curves, board.results, board.images)
    wanted = {key for some in panels for key in itertools.chain(*some.values())}
    assert wanted - keys.union(*logged) == {"result/leak_tpr", "result/baseline_tpr"}
    assert logged[1]["round"] == 2 * logged[0]["round"]
    assert records[2].metrics["leak_psnr"] > records[2].metrics["baseline_psnr"]
    assert len(Comparison(records).plots()) == 3


def test_a_tables_columns_are_scored_under_their_own_names(run, table, tmp_path):
    record = run(*QUICK, *table, *FEATURES, folder=tmp_path)
    columns = record.tables["columns"].set_index("column")
    assert list(columns.index) == ["<b>pay</b>", "town"]
    assert columns["accuracy"]["town"] > 0.95 > 0.5 > columns["baseline_accuracy"]["town"]
    assert np.isnan(columns["accuracy"]["<b>pay</b>"])
    assert "<b>pay" not in (tmp_path / "report.html").read_text()


def test_a_stopped_run_resumes_with_the_same_result(run, monkeypatch, empty_home):
    overrides = (*QUICK, "label_attack=[across_epochs]", "defense=isotropic_noise", "plots=false")
    whole, heard, keep = run(*overrides), [], Tape.on_gradient

    def stop_once(tape, message):
        heard.append(message.round)
        if len(heard) == 12:
            raise InterruptedError
        keep(tape, message)

    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(Tape, "on_gradient", stop_once)
    with pytest.raises(InterruptedError):
        run(*overrides)
    resumed = run(*overrides)
    assert heard[12:] == list(range(8, 16))
    pd.testing.assert_frame_equal(resumed.rounds, whole.rounds, check_exact=True)
    assert not list((empty_home / "checkpoints").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["party=3"], r"no party=3.*from 1 to 2: 1 \(columns 1-4\)"),
        (["party=0"], "no party=0"),
        (["party=1.5"], "no party=1.5"),
        (["party=true"], "no party=True"),
        (["party='column 1-4'"], "Did you mean 'columns 1-4'"),
        (["secret=label"], "Did you mean 'labels'"),
        (["defense=marvell"], "for two classes, and digits has 10"),
        (["defense=label_dp", "defense.epsilon=0"], "defense.epsilon=0"),
        (["secret=features", "known_rows=5000"], "known_rows=5000"),
        (["label_attack=[]"], "names no attack"),
        (["label_attack=[norm]", "model.epochs=1"], "None of the label attacks norm applies"),
        (["model.epochs=2000", "model.width=256"], r"2\.1 GiB.*Lower model\.epochs"),
        (["model.epochs=1000000000"], r"GiB.*Lower model\.epochs"),
    ],
)
def test_bad_settings_get_a_clear_error(overrides, message, run):
    with pytest.raises(UserError, match=message):
        run(*QUICK, *overrides)


def test_a_defence_of_another_study_is_refused_in_every_direction(run):
    for name in OTHERS:
        defense = instantiate("defense", TARGETS[name])
        with pytest.raises(UserError, match=f"defense={name} does not work with study=inference"):
            as_defense(defense, "labels", name)
    cases = [("inference", "smoothing"), ("evasion", "max_norm"), ("leakage", "bottleneck")]
    for study, name in cases:
        with pytest.raises(UserError, match=f"defense={name} does not work with study={study}"):
            run(f"study={study}", f"defense={name}")
    for name in OURS:
        keys = {
            key: "labels" if key == "protects" else value for key, value in TARGETS[name].items()
        }
        defense = instantiate("defense", keys)
        assert isinstance(defense, InferenceDefense)
        assert describe(defense) == describe(type(defense)())


@pytest.mark.parametrize("secret", ["labels", "features"])
def test_python_runs_the_commands_attacks(secret):
    built = instantiate("", compose(["study=inference"])[0][f"{secret[:-1]}_attack"])
    sides = [{k: describe(v) for k, v in one.items()} for one in (built, default_attacks(secret))]
    assert sides[0] == sides[1]


def test_the_best_trade_offs():
    best = best_trade_offs([1.0, 0.9, 0.9, 0.6, 0.7], [0.8, 0.8, 0.7, 0.6, 0.5])
    assert best.tolist() == [False, True, False, True, False]


def test_the_figures_are_drawn_from_their_stored_numbers(run, tmp_path):
    stored = Path(__file__).parents[2] / "outputs/reference"
    run("study=paper", "figure=inference_labels", f"redraw={stored}", folder=tmp_path)
    plotted = pd.read_csv(tmp_path / "inference_labels/plotted.csv")
    assert plotted["series"].nunique() == 10
    assert (tmp_path / "inference_labels/inference_labels.png").exists()


@soak.only
def test_credit_leaks_through_max_norm(run, shared_data):
    (path,) = shared_data.rglob("UCI_Credit_Card.csv.gz")
    data = "dataset=credit", f"dataset.path={path}", "dataset.samples=6000", "model.epochs=10"
    record = run(*QUICK, *data, "defense=max_norm", "plots=false")
    aucs = record.tables["attacks"].set_index("attack")["auc"]
    assert record.metrics["leak_auc"] > 0.85
    assert aucs["direction"] < 0.8
    assert any("patents" in note for note in record.notes)
