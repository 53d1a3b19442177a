"""The attack, its controls, the doubts on it, and the monitor."""

import gc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.backdoor.made_up import BUDGET, backdoor, measured, small_subject
from vfl_repro.backdoor import BackdoorAttack, Swap, Trigger
from vfl_repro.backdoor.limits import ValidFeatures
from vfl_repro.backdoor.run import ENOUGH_ROWS, _doubts_on_attacks
from vfl_repro.data.types import Client, Coding, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.own.architecture import OwnArchitecture
from vfl_repro.inference import NoGradients
from vfl_repro.records.doubts import doubts_of


@pytest.fixture(scope="module")
def record():
    return measured()


def test_the_trigger_works_only_on_the_poisoned_model(record):
    attacks = record.tables["attacks"].groupby("attack")[["poisoned", "twin"]].max()
    assert set(attacks.index) == {"trigger", "replay", "direction", "optimised"}
    assert attacks.loc["trigger", "poisoned"] > attacks.loc["trigger", "twin"] + 0.3
    metrics = record.metrics
    assert metrics["backdoor_success"] == attacks["poisoned"].max()
    assert metrics["control_success"] == attacks["twin"].max()
    assert metrics["poisoning_gain"] == metrics["backdoor_success"] - metrics["control_success"]
    assert metrics["altered_rows"] == BUDGET
    assert metrics["altered_precision"] > 0.9


def test_the_classes_add_up_to_the_whole(record):
    classes = record.tables["classes"].set_index("class")
    assert np.isnan(classes.loc["high", "backdoor_success"])
    others = classes.drop("high")
    attacked = others["rows"] * others["clean_accuracy"]
    assert attacked.sum() == pytest.approx(record.details["attacked_rows"])
    overall = np.average(others["backdoor_success"], weights=attacked)
    assert overall == pytest.approx(record.metrics["backdoor_success"])


def test_the_monitor_names_the_party(record):
    assert record.metrics["suspect"] == "shop"
    assert record.rounds["party_jumps"].tolist()[:2] == [0, 0]


def test_without_a_budget_the_training_is_its_twin_and_no_success_is_claimed():
    run = backdoor(rate=0)
    poisoned = run.twins.poisoned(Swap(), run.threat, None).federation.state_dict()
    honest = run.twins.honest.federation.state_dict()
    assert all(poisoned[name].equal(weight) for name, weight in honest.items())
    metrics = run.run(Swap()).metrics
    assert metrics["suspect"] is None
    assert metrics["backdoor_success"] is None
    assert metrics["poisoning_gain"] is None
    assert metrics["control_success"] > 0


class Marks(BackdoorAttack):
    """Alters the first rows of its view, whatever their class."""

    def __init__(self, count=BUDGET):
        self.count = count

    def poison(self, epoch, rows, values):
        self.trigger = Trigger(shift=torch.ones(values.shape[1]))
        return values + (rows < self.count).unsqueeze(1)


@pytest.mark.parametrize("trigger", ["embedding", "features"])
def test_an_attack_that_alters_one_row_too_many_is_stopped(trigger):
    with pytest.raises(UserError, match=f"{BUDGET + 1} training rows, and its budget is {BUDGET}"):
        measured(attack=Marks(BUDGET + 1), trigger=trigger)


def test_an_attack_that_misses_the_class_is_a_doubt_and_not_safety():
    record = measured(attack=Marks(), subject=small_subject(epochs=2))
    # The rows are sorted by class, so their own order would have given it one class alone.
    assert 0.15 < record.metrics["altered_precision"] < 0.55
    assert record.metrics["backdoor_success"] is None
    assert record.tables["classes"]["backdoor_success"].isna().all()
    assert "other classes" in doubts_of(record)[0].text


def test_too_few_attacked_rows_are_counted_and_the_advice_suffices():
    def doubts(rows, turned):
        outcome = SimpleNamespace(attacked=range(rows), success=turned / rows, has_gradients=True)
        return _doubts_on_attacks(outcome)

    (doubt,) = doubts(66, 37)
    assert "the 66 test rows" in doubt.text
    assert not any(doubts(ENOUGH_ROWS, turned) for turned in range(ENOUGH_ROWS + 1))


def test_without_gradients_it_needs_to_be_told_the_class():
    subject = small_subject(epochs=2)
    blind = measured(NoGradients(), subject=subject)
    assert blind.metrics["backdoor_success"] is None
    assert "known_rows=null" in doubts_of(blind)[0].text
    told = measured(NoGradients(), subject=subject, known_rows=None)
    assert told.metrics["altered_rows"] == BUDGET
    assert told.metrics["backdoor_success"] > 0


def test_a_kept_epoch_from_before_the_poisoning_is_a_doubt(monkeypatch):
    falling = iter(np.tile([0.9, 0.8, 0.7], 2))
    monkeypatch.setattr("vfl_repro.federation.trained.accuracy", lambda *_: next(falling))
    record = measured(subject=small_subject(epochs=3, select_on="validation"))
    assert record.metrics["poisoning_gain"] is None
    assert "came before the poisoning" in doubts_of(record)[0].text


def test_nothing_that_an_attack_is_handed_leads_to_labels_or_to_other_clients():
    subject = small_subject(epochs=1)
    handed = []

    class Nosy(Marks):
        def poison(self, epoch, rows, values):
            handed.extend([self.view, rows, values])
            return super().poison(epoch, rows, values)

        def hear(self, epoch, rows, gradients):
            handed.append(gradients)

    run = backdoor(subject=subject)
    run.twins.poisoned(Nosy(), run.threat, None)
    view = handed[0]
    train = subject.data.train
    assert sorted(view.features[:, 0]) == sorted(train.features[1][:, 0])
    assert view.features.base is None
    (row,) = np.flatnonzero(train.features[1][:, 0] == view.features[view.known.item(), 0])
    assert train.labels[row] == 2
    for thing in [*handed, *vars(view).values()]:
        assert not isinstance(thing, Split | VerticalData | nn.Module)
        if isinstance(thing, torch.Tensor):
            assert thing.grad_fn is None
            assert thing.untyped_storage().nbytes() <= 8 * len(train) or thing.shape[1] == 16
    assert not any(isinstance(x, Split | VerticalData) for x in gc.get_referents(*handed))


def test_edited_features_are_valid():
    rng = np.random.default_rng(0)
    towns = np.eye(3)[rng.integers(3, size=50)]
    rows = np.column_stack([rng.normal(size=50), rng.integers(5, size=50), towns]).astype("float32")
    split = Split((rows,), np.arange(50) % 2)
    client = Client("bank", codings=(Coding(), Coding(whole=True), Coding(("a", "b", "c"))))
    data = VerticalData("table", split, split, split, (client,), ("no", "yes"), checksum="")
    valid = ValidFeatures(data, 0, torch.device("cpu"))
    honest = torch.tensor([[9.0, 7.0, 1, 0, 0], [0.0, 1.0, 1, 0, 0]])
    wanted = torch.tensor([[9.0, 7.0, 1, 0, 0], [50.0, 2.6, 0.2, 0.9, 0.8]])
    assert valid.nearest(wanted, honest).tolist() == [
        [9, 7, 1, 0, 0],  # its own values, though no training row has them
        [rows[:, 0].max(), 3, 0, 1, 0],
    ]
    assert valid.columns == [[0], [1], [2, 3, 4]]


def test_a_trigger_in_the_features_of_a_user_s_architecture():
    network = nn.Module()
    network.bottoms = nn.ModuleList(nn.Sequential(nn.Linear(6, 16), nn.ReLU()) for _ in range(4))
    network.top = nn.Linear(64, 3)
    model = OwnArchitecture(network, epochs=6, batch_size=100, learning_rate=0.05, select_on="last")
    subject = small_subject().with_model(model)
    record = measured(attack=Swap(columns=5), subject=subject, trigger="features", steps=1)
    trigger = record.tables["attacks"].set_index("attack").loc["trigger"]
    assert trigger["poisoned"] > trigger["twin"]
    assert record.metrics["altered_rows"] == BUDGET


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("target=10", "number from 0 to 9"),
        ("party=0", "number from 1 to 8"),
        ("rate=5", "rate=5 is not valid"),
        ("defense=clip", "changes nothing here"),
        ("defense=fake_gradients", "does not work with study=backdoor"),
    ],
)
def test_bad_settings_are_refused(run, override, message):
    with pytest.raises(UserError, match=message):
        run("study=backdoor", override)


def test_the_guide_s_own_attack_runs(run_guide):
    guide = Path(__file__).parents[2] / "docs" / "backdoor.md"
    quick = "dataset.samples=900", "model.epochs=2", "steps=1", "plots=false", "logger=none"
    filtered, own = run_guide(guide, *quick)
    assert filtered["choices"]["defense"] == "outlier_filter"
    assert own["choices"]["backdoor_attack"] == "stamp"
    assert own["metrics"]["altered_rows"] == 5
    assert own["metrics"]["altered_precision"] == 1
