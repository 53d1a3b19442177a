import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests import soak
from tests.evasion.robustness.models import Net, audited, table, trained
from vfl_repro import UserError, load_model, read_record, replay
from vfl_repro.analysis.grouping import group_runs
from vfl_repro.evasion import Corner, Nes, WhiteBox
from vfl_repro.studies.runner import reasons_to_redo

JOB = [
    "model.epochs=4",
    "rounds=2",
    "pool=24",
    "threat.corrupt=1",
    "threat.queries=40",
    "plots=false",
]
VOTE = [*JOB, "defense=bounded_vote", "defense.width=16", "model.width=8", "threat.reach=any"]
THREATS = [{"beta": 0.6}, {"reach": "any", "clip": True}, {"reach": "features"}]
FRESH = """
import sys, torch
from vfl_repro import load_model, replay
from vfl_repro.data import Digits

model, test = load_model(sys.argv[1]), Digits().load().test
print((model.predict([torch.from_numpy(x) for x in test.features]).numpy() == test.labels).mean())
print(*replay(sys.argv[1], model.bottoms, model.top).query("flipped")["sample"])
"""


def broken(record):
    return record.tables["samples"].query("outcome == 'broken'")


@pytest.mark.usefixtures("brief_attacks")
def test_a_fresh_process_and_model_own_get_the_recorded_results(run, forked, tmp_path):
    given = [f"export='{tmp_path}'", f"evidence='{tmp_path}'"]
    record = run(*VOTE, "certify=true", *given)
    accuracy, samples = forked(FRESH, tmp_path).stdout.splitlines()
    assert float(accuracy) == record.metrics["clean_accuracy"]
    assert list(map(int, samples.split())) == broken(record)["sample"].tolist() != []

    own = run(
        *JOB[1:], "model=own", f"model.weights='{tmp_path}'", "threat.reach=any", "certify=true"
    )
    for name in ("clean_accuracy", "robust_accuracy", "certified_accuracy"):
        assert own.metrics[name] == record.metrics[name]


@pytest.mark.parametrize(
    ("threat", "attack"), soak.crossed(THREATS, [Nes, Corner, WhiteBox]), ids=str
)
def test_replayed_inputs_flip_the_samples_that_the_record_says(threat, attack, tmp_path):
    record = audited(threat | {"corrupt": 2}, attack=attack(), evidence=tmp_path)
    found = broken(record)
    net = trained()
    replayed = replay(tmp_path, net.bottoms, net.top)
    assert len(found) > 3
    assert replayed["flipped"].all()
    for column in ("sample", "label", "clients"):
        assert replayed[column].tolist() == found[column].tolist()
    without = audited(threat | {"corrupt": 2}, attack=attack())
    assert without.rounds.equals(record.rounds)


def test_edited_features_differ_only_at_the_corrupted_clients(tmp_path):
    record = audited(
        {"reach": "features", "trusted": [3]}, evidence=tmp_path, cross_check=["square"]
    )
    saved = load_file(tmp_path / "evidence.safetensors")
    rows = broken(record)["sample"].to_numpy()
    edited = [saved[f"features.{number}.1"] for number in (1, 2, 3)]
    changed = [
        (x.numpy() != clean[rows]).any(1) for x, clean in zip(edited, table(40, 1)[0], strict=True)
    ]
    assert torch.equal(torch.tensor([x.tolist() for x in changed]).T, saved["corrupted"])
    assert (trained()(edited).argmax(1).numpy() != table(40, 1)[1][rows]).all()


def test_evidence_of_no_success_replays_to_nothing(tmp_path):
    audited({"beta": 1e-4}, evidence=tmp_path)
    assert replay(tmp_path, trained().bottoms, trained().top).empty


def test_an_export_under_any_includes_the_clip_whatever_the_top_s_form(tmp_path):
    net = copy.deepcopy(trained())
    net.top.append(nn.Softmax(1))
    audited({"reach": "any", "clip": True}, net, export=tmp_path)
    blank = Net()
    blank.top.append(nn.Softmax(1))
    top = load_model(tmp_path, blank).top
    assert torch.equal(top(torch.full((1, 18), 1e3)), top(torch.full((1, 18), torch.inf)))


def test_a_file_that_is_not_ours_is_neither_replaced_nor_loaded(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="which it did not write"):
        audited({}, export=tmp_path)
    with pytest.raises(UserError, match="not a file that export=DIR wrote"):
        load_model(tmp_path)
    with pytest.raises(UserError, match="Cannot write the evidence"):
        audited({}, evidence=tmp_path / "model.safetensors" / "folder")


@pytest.mark.usefixtures("brief_attacks")
def test_an_export_is_no_setting_but_must_be_there(run, tmp_path):
    plain = run(*JOB)
    kept = run(*JOB, "export=true", folder=tmp_path)
    assert len(group_runs([plain, kept])) == 1
    config = read_record(tmp_path).config
    assert (
        reasons_to_redo(config, tmp_path)
        == reasons_to_redo(config | {"export": None}, tmp_path)
        == []
    )
    elsewhere = config | {"export": str(tmp_path / "other")}
    assert reasons_to_redo(elsewhere, tmp_path) == ["its export is missing or has changed"]
    (tmp_path / "model.safetensors").unlink()
    assert reasons_to_redo(config, tmp_path) == ["its export is missing or has changed"]
