"""study=leakage on the clients' shares of a table or an image."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn

from tests import soak
from tests.leakage.test_resume import Fatal, Killed
from vfl_repro.analysis.report import run_report
from vfl_repro.data import Table
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.leakage.population import Population
from vfl_repro.leakage.results import CellScorer
from vfl_repro.leakage.rows.offsets import EXACT_NOISE, aligned
from vfl_repro.leakage.rows.prior import MAX_CODES, replayed
from vfl_repro.leakage.rows.search import adam
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.solve import Solve
from vfl_repro.models import SmallModel
from vfl_repro.records.declaration import built_in_studies
from vfl_repro.records.record import read_record
from vfl_repro.support.progress import OutOfTimeError, until

SMALL = ["study=leakage", "model=small", "images=24", "batch_size=6", "peer=false", "plots=false"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    generator = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("table") / "loans.csv"
    frame = {
        "<b>pay</b>": generator.lognormal(8, 0.5, 600).round(2),
        "town": generator.choice(["Ely", "=Rye", "Wells"], 600),
        "children": generator.poisson(1.5, 600),
        "debt": generator.integers(0, 9000, 600) * generator.integers(0, 2, 600),
    }
    pd.DataFrame(frame).assign(late=np.arange(600) % 2).to_csv(path, index=False)
    return ["dataset=table", f"dataset.path={path}", "dataset.label=late", "dataset.clients=2"]


def test_a_table_comes_back_through_batch_norm(run, table, tmp_path):
    run(*SMALL, *table, "inversion.steps=360", folder=tmp_path)
    record = read_record(tmp_path)
    assert record.metrics["anchored_cell_accuracy"] > 0.97
    assert record.metrics["cell_accuracy"] > 0.97
    assert record.metrics["label_accuracy"] == 1
    panel = built_in_studies()["leakage"].dashboard().results["Cells of a table recovered"]
    assert {key.removeprefix("result/") for key in panel} <= set(record.metrics)
    assert record.details["conclusive"]
    assert "Batch norm hides" in " ".join(record.notes)
    assert "other training rows" in record.details["side_knowledge"]

    cells = record.tables["cells"]
    source = pd.read_csv(table[1].partition("=")[2])
    true = cells[cells["kind"] == "true"]
    recovered = cells[cells["kind"] == "recovered"]
    for column in ("town", "children"):
        assert true[column].tolist() == recovered[column].tolist()
    assert len(true.round(2).merge(source)) == 24
    page = run_report(record)
    assert "&lt;b&gt;pay&lt;/b&gt;" in page
    assert "=Rye" in page


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=cafe", "Use model=small"),
        ("images=5000", "has only"),
        ("batch_size=1", "batch_statistics=false"),
        ("rounds=2", "Too few rounds"),
        ("inversion=inverting_gradients", "for pixels"),
        ("federation=horizontal", "dataset.clients=1"),
        ("peer=3", "true or false"),
    ],
)
def test_mistakes_are_named(run, table, overrides, message):
    with pytest.raises(UserError, match=message):
        run(*SMALL, *table, overrides)


def test_an_own_model_keeps_its_weights_and_so_has_no_epsilon(run, table, plug_in, tmp_path):
    plug_in(
        mine="""
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.bottoms = nn.ModuleList([nn.Linear(4, 8), nn.Linear(2, 8)])
                self.top = nn.Sequential(nn.Tanh(), nn.Linear(16, 2))
        """
    )
    from mine import Net

    save_model(Net(), tmp_path / "net.safetensors")
    own = ["model=own", "model.network._target_=mine.Net"]
    own += [f"model.weights={tmp_path / 'net.safetensors'}"]
    assert run(*SMALL, *table, *own).metrics["exact_share"] == 1
    defended = run(*SMALL, *table, *own, "defense=sample_clipping", "rounds=4", "inversion.steps=1")
    assert defended.metrics["epsilon"] is None
    assert "may have learnt" in " ".join(defended.notes)


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.usefixtures("hasty_solver")
def test_batch_norm_in_training_mode_has_no_epsilon(run, table, statistics):
    short = ["defense=sample_clipping", "rounds=4", "inversion.steps=1", "accuracy_rounds=2"]
    record = run(*SMALL, *table, *short, f"batch_statistics={statistics}")
    assert (record.metrics["epsilon"] is None) == statistics
    assert 0 <= record.metrics["defended_accuracy"] <= 1


def test_a_killed_search_ends_as_an_unbroken_one(run, table, monkeypatch, caplog):
    short = ["images=8", "batch_size=4", "inversion.steps=12", "rounds=6", "learning_rate=0.01"]

    def cells():
        return run(*SMALL, *table, *short).tables["cells"]

    unbroken = cells()
    with monkeypatch.context() as patch:
        patch.setattr("vfl_repro.leakage.run.Checkpoint", lambda path: Fatal(path, 9))
        with pytest.raises(Killed):
            cells()
    assert cells().equals(unbroken)
    assert "Continuing from a checkpoint" in caplog.text


@given(st.permutations(range(10)), st.floats(0, 0.6))
def test_a_number_is_right_within_its_tolerance_in_any_order(order, shift):
    values = np.arange(10, dtype=np.float32)[:, None] ** 3
    split = Split((np.hstack([values, -values]),), np.arange(10) % 2)
    population = Population(VerticalData("", split, split, split, (Client("c"),), (), ""), 10, 0)
    true = population.training(10)[0]
    guess = true[list(order)] + torch.tensor([shift * values.std() / 729, 0])
    cells = CellScorer(population, true).score(guess)
    if abs(shift - 0.319) > 1e-3:
        assert cells.right.all() == (shift < 0.319)


class Branches(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.last = nn.Linear(16, 4)  # declared first, and called last
        self.first = nn.Linear(inputs, 16)

    def forward(self, tile):
        return self.last(self.first(tile.flatten(1)).relu())


class NotSequential:
    def networks(self, shape, parts, classes):
        return [Branches(np.prod(shape)) for _ in range(parts)], nn.Linear(4 * parts, classes)


def test_tiles_take_the_general_route_where_the_exact_one_does_not_apply(workers, attack):
    result = attack(workers(model=NotSequential()), Solve(120))
    assert result.metrics["exact_share"] == 1
    assert "does not apply" in result.findings


def made_up(path, rows, **columns):
    """A table of these columns, written to `path` and shared by two clients."""
    pd.DataFrame(columns).assign(late=np.arange(rows) % 2).to_csv(path, index=False)
    return Table(path=path, label="late", clients=2).load()


def as_the_server_knows(data, model, count, seed):
    """The private rows in [0, 1], the server's runs of `model`, and its prior."""
    population = Population(data, count, seed)
    knowledge = population.knowledge()[0]
    setting = Setting(population.layout, count, 8, population.shape, 2, knowledge=knowledge)
    for module in model.modules():
        module.track_running_stats = False
    return population.training(count)[0].flatten(1).float(), *replayed(model, setting)


@pytest.mark.parametrize("seed", range(4))
def test_whole_numbers_and_limits_pin_what_batch_norm_hides(tmp_path, seed):
    generator = np.random.default_rng(seed)
    data = made_up(
        tmp_path / "whole.csv",
        300,
        age=generator.integers(18, 80, 300),
        visits=generator.poisson(2, 300),
        town=generator.choice(["Ely", "Rye", "Wells"], 300),
        debt=generator.exponential(size=300) * generator.integers(0, 2, 300),
    )
    torch.manual_seed(seed)
    true, _, prior = as_the_server_knows(data, SmallModel(8).build(data), 128, seed)
    rough = prior.calibrated(1.7 * true + torch.rand(true.shape[1]))
    assert (aligned(rough, prior, EXACT_NOISE) - true).abs().max() < 1e-3


class LooksUp(nn.Module):
    def __init__(self, categories):
        super().__init__()
        self.table = nn.Embedding(categories, 4)

    def forward(self, one_hot):
        return self.table(one_hot.argmax(1))


def test_a_one_hot_column_without_a_slope_is_one_choice(tmp_path):
    """A try for each of its features would cost the square of their number."""
    shops = [f"shop {number % 101}" for number in range(1500)]
    data = made_up(tmp_path / "shops.csv", 1500, pay=np.sin(np.arange(1500)), shop=shops)
    bottoms = [BottomModel(nn.Linear(1, 4)), BottomModel(LooksUp(101))]
    model = Federation(bottoms, TopModel(nn.Linear(8, 2)))
    _, _, prior = as_the_server_knows(data, model, 16, 0)
    ((features, values),) = prior.code_choices()
    assert features == slice(1, 102)
    assert len(values.argmax(1).unique()) == len(values) == MAX_CODES
    assert (values.round().sum(1) == 1).all()


def test_a_deadline_stops_the_search_within_a_step(tmp_path, monkeypatch):
    data = made_up(tmp_path / "two.csv", 100, pay=np.sin(np.arange(100)), age=np.arange(100) % 7)
    true, replay, _ = as_the_server_knows(data, SmallModel(8).build(data), 16, 0)
    rows = true[None].requires_grad_()
    steps = []
    monkeypatch.setattr("vfl_repro.support.progress.time.monotonic", lambda: len(steps))

    def objective(step):
        steps.append(step)
        return replay.logits(rows).square().sum()

    with pytest.raises(OutOfTimeError), until(2.5):
        adam(objective, {rows: 0.1}, 1000)
    assert steps == [0, 1, 2]


@soak.only
def test_matching_hands_a_stalled_search_back_to_the_spaces(run, table, monkeypatch):
    monkeypatch.setattr("vfl_repro.leakage.rows.solver.CYCLES", 1)  # the search ends far off
    record = run(*SMALL, *table, "inversion.steps=360")
    assert record.details["conclusive"]
    assert record.metrics["anchored_cell_accuracy"] == 1
