"""The attacks on a recording: what they find, and what is refused or withheld."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.commands import command
from tests.examples import python_blocks
from tests.inference.recorded.loops import GUIDE, Loop, documented_writer, noisy, numpy_training
from vfl_repro import UserError, audit_federation, audit_inference, read_record
from vfl_repro.data.recording import read_recording, write_recording
from vfl_repro.inference import Decoder, Direction, Embeddings, Inversion, NoGradients
from vfl_repro.inference.trial import Tape
from vfl_repro.records.doubts import doubts_of
from vfl_repro.studies.identity import identity_of

QUICK = {"labels": {"direction": Direction()}, "features": {"decoder": Decoder(0)}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "training.safetensors"


@pytest.fixture(scope="module")
def defended(tmp_path_factory):
    """A training with its own noise, and its file."""
    path = tmp_path_factory.mktemp("recorded") / "noisy.safetensors"
    return Loop(rows=400).train(path, noisy), path


def attack(path, *model_and_data, secret="labels", **more):
    more = {"attacks": QUICK[secret]} | more
    return audit_inference(*model_and_data, secret=secret, party="shop", messages=path, **more)


def reasons(record):
    return " ".join(doubt.text for doubt in doubts_of(record))


def test_the_guide_s_training_leaks_less_than_our_retraining(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*python_blocks(GUIDE), names)
    given = [names[name] for name in ("bottoms", "top", "x", "y")]
    recorded = names["leak"]
    retrained = attack(None, *given, epochs=3)
    assert recorded.details["leak_source"] == {"labels": "recorded"}
    assert retrained.details["leak_source"] == {"labels": "retrained"}
    assert recorded.metrics["leak_auc"] < 0.9 < 0.99 < retrained.metrics["leak_auc"]
    recorded = attack("training.safetensors", *given, secret="features")
    retrained = attack(None, *given, secret="features", epochs=3)
    assert recorded.metrics["leak_r2"] < 0.8 < 0.99 < retrained.metrics["leak_r2"]


def test_the_order_and_split_of_the_data_play_no_part(path):
    loop = Loop()
    batches = [rows for _ in range(3) for rows in torch.randperm(200).split(64)[:-1]]  # drop_last
    loop.train(path, batches=batches)
    order = torch.randperm(300)
    x = {name: share[order].half().float() for name, share in loop.x.items()}
    given = loop.bottoms, loop.top, x, loop.y[order]
    record = attack(path, *given, seed=5)
    assert record.metrics["leak_auc"] > 0.99
    assert record.metrics["test_auc"] > 0.8  # on the rows that were not trained on
    inverted = attack(path, *given, secret="features", attacks={"inversion": Inversion(5)})
    assert inverted.metrics["leak_r2"] > 0.99


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x | {"shop": x["shop"].flip(0)}, y), "rows in noisy.* are not in the data"),
        (lambda x, y: (x | {"shop": 2 * x["shop"]}, y), "scaled otherwise"),
        (lambda x, y: (x, y.flip(0)), "have another label in the data"),
    ],
)
def test_other_data_is_refused(defended, change, message):
    loop, path = defended
    with pytest.raises(UserError, match=message):
        attack(path, loop.bottoms, loop.top, *change(loop.x, loop.y))


def test_a_missing_party_is_refused(defended, path):
    loop, whole = defended
    recording = read_recording(whole)
    write_recording(path, replace(recording, parties={"shop": recording.parties["shop"]}))
    with pytest.raises(UserError, match="Record every party"):
        attack(path, *loop.model_and_data)


def with_gradients(recording, change):
    shop = recording.parties["shop"]
    changed = replace(shop, gradients=change(shop.gradients.copy()))
    return replace(recording, parties=recording.parties | {"shop": changed})


def lose(every, value):
    def change(gradients):
        gradients[::every] = value
        return gradients

    return lambda recording: with_gradients(recording, change)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda recording: recording, None),
        (lose(50, np.inf), None),
        (lose(5, np.nan), "20% of the recorded messages"),
        (lambda recording: replace(recording, complete=False), "lacks a part"),
    ],
)
def test_a_small_leak_stands_only_on_a_whole_recording(defended, path, change, reason):
    write_recording(path, change(read_recording(defended[1])))
    record = attack(path)
    assert record.metrics["attack_auc"] < 0.8
    assert (record.metrics["leak_auc"] is None) == bool(reason)
    assert (reason or "") in reasons(record)


def test_gradients_that_were_never_logged_are_refused(defended, path):
    write_recording(path, lose(1, 0.0)(read_recording(defended[1])))
    with pytest.raises(UserError, match="all zero"):
        attack(path)


def test_few_of_the_rows_or_rows_drawn_by_class_withhold_the_leak(path):
    loop = Loop().train(path, noisy, batches=[torch.arange(100)])
    assert "Only 33% of the data's rows" in reasons(attack(path, *loop.model_and_data))
    loop.train(path, noisy, batches=[torch.arange(300), loop.y.nonzero()[:, 0]])
    record = attack(path)
    assert record.metrics["leak_auc"] is None
    assert "How often a row is drawn" in reasons(record)


def test_what_needs_the_trained_bottom_is_withheld_without_it(defended):
    loop, path = defended
    both = {"secret": "features", "attacks": QUICK["features"] | {"inversion": Inversion(5)}}
    assert attack(path, *loop.model_and_data, **both).metrics["leak_r2"] < 0.8
    alone = attack(path, **both)
    assert alone.metrics["leak_r2"] is None
    assert alone.metrics["attack_r2"] < 0.8
    assert "inversion could not run" in reasons(alone)
    other = attack(path, *Loop(rows=400, seed=1).model_and_data)
    assert other.metrics["leak_auc"] is None
    assert "another training" in reasons(other)
    with pytest.raises(UserError, match="does not hold the trained bottom"):
        attack(path, secret="features", attacks={"inversion": Inversion(5)})


def test_the_guide_s_numpy_writer_serves_the_command(path, tmp_path):
    documented_writer()(path, *numpy_training())
    arguments = ["study=inference", "party=shop", f"messages={path}", "label_attack=[sign]"]
    command(*arguments, "logger=none", "plots=false", "hydra.run.dir=run", cwd=tmp_path)
    record = read_record(tmp_path / "run")
    assert record.metrics["leak_auc"] == 1
    assert record.choices["dataset"] == "recorded"
    assert not doubts_of(record)
    assert "your recorded training" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    in_python = attack(path).identity["messages"]
    documented_writer()(path, *numpy_training(rows=301))
    assert identity_of(record.config)["messages"] != record.identity["messages"]
    assert attack(path).identity["messages"] != in_python


@pytest.mark.parametrize(("secret", "key"), [("labels", "gradients"), ("features", "embeddings")])
def test_messages_under_the_wrong_rows_do_not_read_as_safe(path, secret, key):
    batches, *rest = numpy_training()
    for batch in batches:
        batch[f"{key}/shop"] = batch[f"{key}/shop"][np.argsort(batch["rows"])]
    documented_writer()(path, batches, *rest)
    record = attack(path, secret=secret)
    assert record.metrics["leak_auc" if secret == "labels" else "leak_r2"] is None
    assert "filed under the wrong rows" in reasons(record)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, about: arrays.update(rows=np.sort(arrays["rows"])), "different labels"),
        (lambda arrays, about: arrays.update(rows=arrays["rows"] + 1), "and not IDs"),
        (lambda arrays, about: arrays.update(labels=arrays["labels"] / 2), "one whole number"),
        (lambda arrays, about: arrays.update(rounds=arrays["rounds"][1:]), "must have 600"),
        (lambda arrays, about: arrays.pop("gradients/shop"), "no array 'gradients/shop'"),
        (lambda arrays, about: arrays["outputs/shop"].fill(np.nan), "NaN"),
        (lambda arrays, about: about.pop("complete"), '"complete"'),
        (lambda arrays, about: about.update(parties="shop"), "list of different names"),
        (lambda arrays, about: about.update(format_version=2), "newer vfl-repro"),
        (lambda arrays, about: about.update(kind="export"), "no recording"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(path, change, message):
    documented_writer()(path, *numpy_training())
    arrays = load_file(path)
    with safe_open(path, "numpy") as file:
        about = json.loads(file.metadata()["vfl_repro"])
    change(arrays, about)
    save_file(arrays, path, {"vfl_repro": json.dumps(about)})
    with pytest.raises(UserError, match=message):
        read_recording(path)


@pytest.mark.parametrize("more", [{"defense": NoGradients()}, {"secret": "membership"}])
def test_what_a_recording_cannot_show_is_refused(path, more):
    with pytest.raises(UserError, match=r"(?i)leave messages out"):
        audit_inference(messages=path, **more)


@given(st.lists(st.integers(0, 5), max_size=30))
def test_a_tape_keeps_every_message_in_order_under_its_row(more):
    rows = np.array([*more, *range(6)])
    rounds = np.arange(len(rows))
    tape = Tape(0, 0, 6, gradients=True)
    tape.fill(rows, rounds, rounds[:, None].astype(np.float32))
    for row, kept in enumerate(tape.rounds.T.tolist()):
        assert list(dict.fromkeys(kept)) == rounds[rows == row].tolist()
    assert tape.values[..., 0].equal(tape.rounds.float())


def test_an_audit_says_which_training_it_measured(defended, monkeypatch, tmp_path):
    loop, path = defended
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    quick = QUICK | {"labels": {"direction": Direction(), "embeddings": Embeddings()}}
    monkeypatch.setattr("vfl_repro.inference.checks.attacks_on_training", quick.get)

    def audit(**more):
        record = audit_federation(
            *loop.model_and_data,
            training_features=loop.x,
            training_labels=loop.y,
            threat={"trusted": ["bank"]},
            checks=["labels", "features"],
            fixes=False,
            worth=False,
            **more,
        )
        notes = record.tables["findings"].set_index("check")["note"]
        return record, notes["labels"], set(record.details["leak_source"].items())

    recorded, note, sources = audit(messages=path, output_dir=tmp_path)
    assert sources == {("labels", "recorded"), ("features", "recorded")}
    assert "your recorded training" in note
    assert "your recorded training" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert recorded.metrics["leak_auc"] < 0.8
    under_defense, note, sources = audit(messages=path, defense=NoGradients())
    assert sources == {("labels", "retrained"), ("features", "retrained")}
    assert "on a retraining here" in note
    assert any("without this audit's defence" in text for text in under_defense.notes)
