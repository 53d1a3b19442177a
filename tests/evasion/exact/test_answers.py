"""Trees in the one worst case: threats, arms, goals and evidence."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from tests.models.trees.random_trees import random_ensemble
from vfl_repro.bandits import RandomArm
from vfl_repro.data.types import Client, Split
from vfl_repro.evasion import ReplyNoise, Server, Square, Threat
from vfl_repro.evasion.deliverables import Witnesses
from vfl_repro.evasion.rounds.campaign import Campaign
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import make_victim
from vfl_repro.models.trees.top import TreeTop
from vfl_repro.records.doubts import doubts_of
from vfl_repro.support.runtime import seeded

CLIENTS = [Client("numbers"), Client("flags"), Client("codes")]
COLUMNS = [[0, 1], [2, 3, 4], [5]]
LEVELS = np.float32([-1.1, -0.25, 0.1, 0.5, 1.3])
ENSEMBLE = random_ensemble(3, width=6, trees=14, depth=3, classes=3, categorical=[5])


@cache
def table(count, seed):
    rng = np.random.default_rng(seed)
    numbers = rng.choice([*LEVELS, np.nan], (count, 2))
    flags = np.eye(3)[rng.integers(3, size=count)]
    return np.column_stack([numbers, flags, rng.integers(4, size=count)]).astype(np.float32)


ROWS = table(24, 1)
LABELS = ENSEMBLE.predict(ROWS)


def recorded(threat, top=None, bottoms=None, server=None, rows=ROWS, **settings):
    """The record of a run whose rounds attack every sample through every arm, and its evidence."""
    top = top or TreeTop(ENSEMBLE, holds_columns=True)
    bottoms = bottoms or [nn.Flatten()] * 3
    test = Split(tuple(rows[:, own] for own in COLUMNS), LABELS)
    known = table(300, 0) if top.holds_columns else np.nan_to_num(table(300, 0), nan=LEVELS[2])
    training = [known[:, own] for own in COLUMNS]
    victim = make_victim(bottoms, Top(top), test, training, CLIENTS, torch.device("cpu"))
    campaign = Campaign(
        [client.name for client in CLIENTS],
        RandomArm(),
        Square(),
        server or Server(),
        Threat(**{"corrupt": 1, "queries": 12, "range": "value", **threat}),
        RoundSettings(**{"rounds": 3, "batch_size": 24, "bracket": 0, **settings}),
    )
    witnesses = Witnesses()
    return campaign.run(victim, witnesses=witnesses), witnesses.found


def edits_of(client, row, share):
    """All that the client may make of its part of the row."""
    if client:
        return [np.eye(3), np.arange(4)[:, None]][client - 1]
    near = [LEVELS[~(np.abs(LEVELS - own) > share * np.ptp(LEVELS))] for own in row[:2]]
    return list(product(*([*levels, np.nan] for levels in near)))


def classes_in_reach(row, members, share):
    parts = [
        edits_of(client, row, share) if client in members else [row[own]]
        for client, own in enumerate(COLUMNS)
    ]
    return set(ENSEMBLE.predict(np.float32([np.hstack(edit) for edit in product(*parts)])))


@pytest.mark.parametrize(
    "threat",
    [{}, {"share": 0.3}, {"corrupt": 2, "share": 0.2}, {"goal": "targeted", "target": 1}],
    ids=str,
)
def test_each_arm_s_edits_flip_just_what_enumeration_flips(threat):
    record, found = recorded({"reach": "features", **threat})
    share = threat.get("share", 1)
    stands = np.ones(len(ROWS), bool)
    for _, arm in record.tables["exact"].iterrows():
        members = [int(number) - 1 for number in arm["clients"].split()]
        in_reach = [classes_in_reach(row, members, share) for row in ROWS]
        flips = np.array([len(classes) > 1 for classes in in_reach])
        stands &= ~flips
        if "target" in threat:
            flips = np.array([1 in classes for classes in in_reach])[LABELS != 1]
        assert (arm["broken"], arm["undecided"]) == (flips.mean(), 0)
    assert record.tables["exact"]["broken"].between(0.1, 0.9).any()
    metrics = record.metrics
    assert metrics["robust_accuracy"] == metrics["certified_accuracy"] == stands.mean()
    assert metrics["exact_asr"] == metrics["asr_bound"] >= metrics["best_asr"]
    assert sorted(found) == np.flatnonzero(~stands).tolist()
    for sample, witness in found.items():
        sent = ROWS[sample].copy()
        for member, (edited,) in zip(witness.members, witness.features, strict=True):
            sent[COLUMNS[member]] = edited
        np.testing.assert_array_equal(sent, witness.embedding)
        assert sorted(sent[2:5]) == [0, 0, 1]
        assert ENSEMBLE.predict(sent[None]) != LABELS[sample]


def test_a_wider_threat_flips_more_and_none_leaves_a_doubt():
    threats = [{"beta": 0.02}, {"beta": 0.02, "range": "pool"}, {"beta": 2}, {"reach": "any"}]
    shares = []
    for threat in threats:
        record, found = recorded({"trusted": ["flags"], **threat})
        assert not record.tables["exact"]["undecided"].any()
        assert not [doubt for doubt in doubts_of(record) if "robust_accuracy" in doubt.metrics]
        shares.append(record.metrics["robust_accuracy"])
    assert shares[0] >= shares[1] > shares[2] >= shares[3]
    answered = {sample: own.leaves for sample, own in found.items() if own.leaves is not None}
    assert answered
    for sample, leaves in answered.items():
        assert (ENSEMBLE.base + ENSEMBLE.value[leaves].sum(0)).argmax() != LABELS[sample]


def test_behind_bottoms_any_is_one_embedding_and_a_clip_limits_it():
    rows = np.nan_to_num(ROWS)
    threat = {"reach": "any", "trusted": [1, 2]}
    answered, sent, clipped = (
        recorded(threat | {"clip": clip}, TreeTop(ENSEMBLE, holds_columns=holds), rows=rows)[0]
        for holds, clip in [(True, True), (False, False), (False, True)]
    )
    right = rows[ENSEMBLE.predict(rows) == LABELS]
    for record, codes in [(sent, [0, 1, 2, 3, 4, np.nan]), (clipped, [0, 1, 2, 3])]:
        classes = [ENSEMBLE.predict(np.insert(right[:, :5], 5, code, axis=1)) for code in codes]
        assert record.metrics["exact_asr"] == (np.ptp(classes, axis=0) > 0).mean()
    assert answered.metrics["exact_asr"] > sent.metrics["exact_asr"] > clipped.metrics["exact_asr"]


def test_edits_behind_a_bottom_are_bounded_and_what_stays_open_is_withheld(monkeypatch):
    monkeypatch.setattr("vfl_repro.evasion.worst_case.Standing._persist", lambda *given: None)
    with seeded(0):
        mixer = nn.Linear(3, 3).requires_grad_(False)
    mixer.weight[:] = 9 * mixer.weight
    bottoms = [nn.Flatten(), mixer, nn.Flatten()]
    threat = {"reach": "features", "trusted": [1, 3]}
    record, _ = recorded(threat, TreeTop(ENSEMBLE), bottoms, rows=np.nan_to_num(ROWS))
    (arm,) = record.tables["exact"].itertuples()
    assert min(arm.proved, arm.undecided) > 0
    assert record.metrics["certified_accuracy"] > 0
    assert record.metrics["robust_accuracy"] is record.metrics.get("exact_asr") is None


def test_without_exact_answers_no_black_box_figure_stands():
    record, _ = recorded({"beta": 0.02}, server=ReplyNoise(1e-6), cross_check=["square"], pool=1)
    assert record.metrics["robust_accuracy"] is record.metrics["certified_accuracy"] is None
    assert "no exact answer" in " ".join(record.notes)


@pytest.mark.parametrize(
    "flaw",
    [{"doubt": "It was misread."}, {"library": replace(ENSEMBLE, value=-ENSEMBLE.value).scores}],
    ids=["doubted", "contradicted"],
)
def test_trees_that_may_not_be_the_deployed_model_prove_nothing(monkeypatch, flaw):
    monkeypatch.setattr("vfl_repro.evasion.worst_case.Standing._persist", lambda *given: None)
    top = TreeTop(ENSEMBLE, holds_columns=True, **flaw)
    metrics = recorded({"reach": "any", "trusted": [1, 2]}, top)[0].metrics
    assert metrics["certified_accuracy"] is metrics["asr_bound"] is None
    assert metrics["robust_accuracy"] is None


def test_the_bracket_of_trees_has_nothing_undecided():
    table = recorded({"beta": 0.3}, certify=True, bracket=12)[0].tables["bracket"]
    assert not table["undecided"].any()
    assert table["broken"].iloc[0] < table["broken"].iloc[-1]
