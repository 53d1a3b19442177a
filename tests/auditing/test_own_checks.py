"""A user's check or attacker that contradicts itself must never read as safe."""

from dataclasses import dataclass

import pandas as pd
import pytest

from tests.auditing.federations import linear
from vfl_repro import audit_federation
from vfl_repro.analysis.grouping import changed_parts
from vfl_repro.errors import UserError
from vfl_repro.federation import Actor, Finding
from vfl_repro.federation.exchange import Exchange
from vfl_repro.records import Check, Metric, Study
from vfl_repro.records.record import Record

HARM = Metric("harm", worse="higher")


def finding(**changes):
    figures = {"metric": "harm", "value": 0.1, "low": 0.09, "high": 0.11, "baseline": 0.1}
    return Finding(**figures | changes, samples=5000)


def gate(metrics, measure, require):
    @dataclass
    class Own(Study):
        name = "own"
        audit_checks = (
            Check(name="own", title="Own", assumption="cheats", metrics=metrics, measure=measure),
        )

    bottoms, top, features, labels = linear([1.0, 1.0], rows=100)
    record = audit_federation(
        *(bottoms, top, features, labels),
        training_features=features,
        training_labels=labels,
        checks=[Own],
        fixes=False,
        worth=False,
        require=require,
    )
    return record.metrics["passed"]


def test_a_sound_check_passes():
    assert gate([HARM], lambda examination, party: finding(), {"harm": "<0.95"})


@pytest.mark.parametrize(
    "changes",
    [
        {"value": 0.9},
        {"baseline": float("nan")},
        {"value": 0.99, "low": 0.98, "high": 1.0, "metrics": {"harm": 0.1}},
    ],
    ids=["above its interval", "no baseline", "stated twice"],
)
def test_a_finding_that_contradicts_itself_fails_the_gate(changes):
    assert not gate([HARM], lambda examination, party: finding(**changes), {"harm": "<0.95"})


def test_a_main_figure_of_which_lower_is_worse_fails_the_gate():
    metrics = [Metric("harm", worse="lower")]
    assert not gate(metrics, lambda examination, party: finding(), {"harm": ">0"})


def test_a_metric_without_a_direction_fails_the_gate_where_parties_differ():
    def measure(examination, party):
        return finding(metrics={"other": 0.05 if party else 0.95})

    assert not gate([HARM, Metric("other")], measure, {"other": ">0.5"})


def test_a_misspelt_direction_is_refused():
    with pytest.raises(UserError, match="higher, lower"):
        Metric("harm", worse="high")


def test_an_actor_that_would_never_act_is_refused():
    class Misspelt(Actor):
        def change_embeddings(self, message):
            return -message.value

    with pytest.raises(UserError, match="is never called"):
        Exchange(actors=[Misspelt(0)])
    with pytest.raises(UserError, match="Pass it in `actors`"):
        Exchange(listeners=[Actor(0)])
    actor = Actor(0)
    assert Exchange(actors=iter([actor])).actors == [actor]


def test_a_list_of_options_is_refused_by_the_command(run):
    with pytest.raises(UserError, match="-m attack=nes,square"):
        run("attack=[nes,square]")


def test_runs_of_different_code_are_told_apart_whatever_their_other_settings():
    def record(party, version):
        made = Record("own", {}, pd.DataFrame())
        made.config = {"study": {"_target_": "own.Own"}, "party": party}
        made.identity = {"study": version, "settings": str(party)}
        return made

    assert changed_parts([record(1, "old"), record(2, "new")]) == ["study"]
    assert changed_parts([record(1, "new"), record(2, "new")]) == []
