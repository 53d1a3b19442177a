import copy

import pytest
import torch
from torch import nn

from tests import soak
from tests.evasion.robustness.models import Net, audited, table, trained
from vfl_repro import UserError, load_model
from vfl_repro.evasion import AdversarialTraining, BoundedVote, CertifiedTraining, Square
from vfl_repro.evasion.defenses.training import plain_graph
from vfl_repro.federation import trained as training
from vfl_repro.support.cache import load_arrays

SHORT = {"length": 0.15, "learning_rate": 0.03, "batch_size": 128}


@pytest.mark.parametrize(
    ("kind", "threat"),
    soak.crossed(
        [AdversarialTraining, CertifiedTraining], [{"beta": 0.6}, {"reach": "any", "clip": True}]
    ),
)
def test_training_against_a_threat_raises_what_is_proved(kind, threat):
    before = copy.deepcopy(trained().state_dict())
    plain, hardened = (audited(threat, defense=x, certify=True) for x in (None, kind(**SHORT)))
    assert hardened.metrics["certified_accuracy"] > plain.metrics["robust_accuracy"] + 0.05
    assert hardened.metrics["undefended_accuracy"] == plain.metrics["undefended_accuracy"]
    assert "trained further, against 1 corrupted client" in hardened.notes[0]
    assert all(torch.equal(before[name], x) for name, x in trained().state_dict().items())


@pytest.mark.parametrize("threat", [{"clip": True}, {"clip": False}, {"trusted": [1]}], ids=str)
def test_a_vote_withstands_anything_and_the_attack_meets_its_certificate(threat):
    record = audited({"reach": "any"} | threat, defense=BoundedVote(16, **SHORT), certify=True)
    found = record.metrics
    assert 0.7 < found["certified_accuracy"] <= found["robust_accuracy"]
    assert found["robust_accuracy"] < found["certified_accuracy"] + 0.1


@pytest.mark.parametrize(
    ("threat", "given", "message"),
    [
        ({"corrupt": 2}, {"defense": BoundedVote()}, "honest majority.*threat.corrupt=1 or less"),
        ({}, {"defense": BoundedVote(corrupt=2)}, "honest majority.*defense.corrupt=1 or less"),
        ({}, {"defense": BoundedVote(), "training_labels": None}, "training_labels"),
        ({}, {"defense": BoundedVote(), "training_labels": [0, 1]}, "there are 2 labels"),
        ({}, {"defense": AdversarialTraining(corrupt=4)}, "defense.corrupt=4"),
    ],
)
def test_what_cannot_be_trained_is_refused(threat, given, message):
    with pytest.raises(UserError, match=message):
        audited(threat, **given)


def test_certified_training_names_a_layer_with_no_bound():
    net = copy.deepcopy(trained())
    net.top[1] = nn.Mish()
    with pytest.raises(UserError, match=r"mish in Mish \(layer 1\).*adversarial_training"):
        audited({}, net, defense=CertifiedTraining(**SHORT))


def weights_after(home, threat=None, net=None, kind=CertifiedTraining):
    audited(
        threat or {},
        net,
        defense=kind(length=0.01, batch_size=128),
        attack=Square(),
        measure_arms=False,
    )
    return sorted(home.glob("weights/*.safetensors"))


def test_weights_are_kept_by_the_threat_and_the_weights_they_started_from(empty_home):
    other = copy.deepcopy(trained())
    other.top[0].bias += 0.1
    changes = [({}, None), ({"queries": 70}, None), ({"beta": 0.1}, None), ({}, other)]
    assert [len(weights_after(empty_home, *each)) for each in changes] == [1, 1, 2, 3]
    votes = [weights_after(empty_home, x, kind=BoundedVote) for x in ({}, {"reach": "any"})]
    assert len(votes[0]) == len(votes[1]) == 4


def test_a_training_that_is_stopped_resumes_to_the_same_weights(empty_home, monkeypatch):
    (path,) = weights_after(empty_home, {"reach": "any"})
    whole = load_arrays(path)
    start = training._Epochs._end_epoch
    starts = []
    path.unlink()

    def stop_once(self, *given):
        starts.append(self.done)
        if len(starts) == 2:
            raise TimeoutError
        start(self, *given)

    monkeypatch.setattr("vfl_repro.support.checkpoint.Checkpoint.is_due", True)
    monkeypatch.setattr(training._Epochs, "_end_epoch", stop_once)
    with pytest.raises(TimeoutError):
        weights_after(empty_home, {"reach": "any"})
    assert weights_after(empty_home, {"reach": "any"}) == [path]
    assert starts == [0, 1, 1, 2]
    assert all((whole[name] == array).all() for name, array in load_arrays(path).items())


def test_a_hardened_model_of_the_user_s_loads_into_their_layers(tmp_path):
    record = audited({"reach": "any"}, defense=CertifiedTraining(**SHORT), export=tmp_path)
    features, labels = table(40, 1)
    model = load_model(tmp_path, Net())
    predicted = model.predict([torch.tensor(x) for x in features]).numpy()
    assert (predicted == labels).mean() == record.metrics["clean_accuracy"]
    with pytest.raises(UserError, match="layers of your own"):
        load_model(tmp_path)


@pytest.mark.parametrize("study", ["inference", "leakage"])
def test_another_study_refuses_these_defences(run, study):
    with pytest.raises(UserError, match="study="):
        run(f"study={study}", "dataset=digits", "defense=bounded_vote")


def test_a_plain_top_trains_to_the_same_weights_without_tracing(empty_home, monkeypatch):
    (path,) = weights_after(empty_home, {"reach": "any"}, kind=CertifiedTraining)
    direct = load_arrays(path)
    path.unlink()
    skipped = []
    monkeypatch.setattr(
        "vfl_repro.evasion.defenses.training.plain_graph",
        lambda *given: skipped.append(plain_graph(*given)),
    )
    weights_after(empty_home, {"reach": "any"}, kind=CertifiedTraining)
    assert skipped[0] is not None
    assert all((direct[name] == array).all() for name, array in load_arrays(path).items())
