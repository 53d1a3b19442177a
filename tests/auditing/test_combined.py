"""Defences that act together: one model, whatever the order, and no promise that they void."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from tests.auditing.federations import QUICK, linear
from tests.commands import command
from vfl_repro import audit, audit_federation, audit_inference, load_model
from vfl_repro.auditing.examiner import applied, defended
from vfl_repro.auditing.scope import Scope
from vfl_repro.backdoor import OutlierFilter, SeparateVote, Vflip
from vfl_repro.errors import UserError
from vfl_repro.evasion import (
    AdversarialTraining,
    BoundedVote,
    CertifiedTraining,
    Clipping,
    Dropping,
    LabelOnly,
    RobustLeaves,
    Threat,
)
from vfl_repro.evasion.defenses.defended import origin_under
from vfl_repro.evasion.defenses.hardening import Annealed
from vfl_repro.federation.combined import Combined
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.own.subject import OwnSubject, Samples
from vfl_repro.inference import (
    ClientVotes,
    EarlyStopping,
    IsotropicNoise,
    LabelDP,
    NarrowEmbedding,
    NoGradients,
    Norm,
    WeightDecay,
)
from vfl_repro.inference.trial import TapedTraining
from vfl_repro.leakage.defenses import ClippedNoise
from vfl_repro.models.exported import save_model
from vfl_repro.records.declaration import Fix, overrides_for
from vfl_repro.records.overrides import spelled
from vfl_repro.records.record import read_record
from vfl_repro.studies.configs import compose

WEIGHTS = [1, 1, 0.5, 0.2]
BOTTOMS, TOP, FEATURES, LABELS = linear(WEIGHTS, rows=80)
*_, TRAINING, TRAINING_LABELS = linear(WEIGHTS, seed=1, rows=200)
COMBINATIONS = [
    [Dropping(["shop"])],
    [CertifiedTraining(length=0.005), Clipping(), Dropping(["post"])],
    [CertifiedTraining(), NoGradients(), NarrowEmbedding(), WeightDecay(), ClippedNoise()],
    [BoundedVote(), LabelDP(), NarrowEmbedding(), EarlyStopping(), Dropping([2])],
    [AdversarialTraining(), ClientVotes(), IsotropicNoise()],
    [SeparateVote(), NoGradients(), Clipping(), Dropping(["bank"])],
    [OutlierFilter(), Clipping(), LabelDP()],
    [Vflip(steps=3), NarrowEmbedding()],
]


@pytest.fixture(autouse=True)
def short_trainings(monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_EPOCHS", 2)


def subject_of(training=TRAINING):
    rows = {"test": Samples(FEATURES, LABELS), "training": Samples(training, TRAINING_LABELS)}
    return OwnSubject(BOTTOMS, TOP, **rows, outputs=None, device="cpu")


def under(defense, subject=None):
    subject = subject or subject_of()
    setup = applied(subject, Scope({"corrupt": 1}, subject.names, built_in=False), defense)
    return setup, defended(setup.subject, setup.defense, seed=0)[0]


def network():
    bottoms, top, *_ = linear(WEIGHTS)
    return SimpleNamespace(bottoms=nn.ModuleList(bottoms.values()), top=top)


@pytest.mark.parametrize("parts", COMBINATIONS, ids=lambda parts: Combined(parts).title)
def test_one_model_is_attacked_overheard_and_exported_in_any_order(parts, tmp_path):
    setup, victim = under(parts)
    scores = victim.top(victim.embeddings)
    assert np.array_equal(victim.labels, LABELS)
    _, reversed_victim = under(parts[::-1])
    assert torch.equal(reversed_victim.top(reversed_victim.embeddings), scores)

    about = origin_under(setup.subject, setup.defense)
    path = tmp_path / "model.safetensors"
    save_model(path, victim.source.bottoms, victim.top.model, victim.top.outputs, about)
    outputs = load_model(path, network())([FEATURES[name] for name in setup.scope.names])
    assert torch.allclose(victim.top.log_probabilities(outputs), scores, atol=1e-6)

    defense = setup.defense or TrainingDefense()
    if defense.protects != "decisions":  # which goes on from the user's weights
        data = setup.subject.data
        model = defense.scheduled(setup.subject.fresh(), data)
        heard = TapedTraining(model, data, defense, 0, True, seed=0, device=setup.subject.device)
        sent = heard.federation.embed([FEATURES[name] for name in setup.scope.names])
        assert torch.equal(torch.cat(sent, dim=1), victim.embeddings)


@pytest.mark.parametrize(
    "pair",
    [
        (CertifiedTraining(), AdversarialTraining()),
        (BoundedVote(), ClientVotes()),
        (CertifiedTraining(), ClientVotes()),
        (ClientVotes(), NoGradients()),
        (OutlierFilter(), Vflip()),
        (RobustLeaves(), NoGradients()),
        (LabelDP(), LabelDP(epsilon=3)),
        # These would let a cheat reach the honest parties' models.
        (SeparateVote(), ClippedNoise()),
        (SeparateVote(), EarlyStopping()),
        (SeparateVote(), Vflip()),
    ],
)
def test_a_pair_that_cannot_work_is_refused_by_name(pair):
    with pytest.raises(UserError, match="cannot be combined") as refusal:
        Combined([Clipping(), *pair][isinstance(pair[0], RobustLeaves) :])
    assert all(type(part).__name__ in str(refusal.value) for part in pair)


@pytest.mark.parametrize("other", [LabelOnly(), "no_gradients", NoGradients])
def test_only_defences_in_training_combine(other):
    with pytest.raises(UserError, match=r"Measure it alone|Give an object"):
        Combined([Clipping(), other])


def test_each_part_acts_beside_a_hardening():
    subject = subject_of()
    parts = [CertifiedTraining(), WeightDecay(weight=0.25), NoGradients(), EarlyStopping()]
    defense = Combined(parts).against(Threat(corrupt=1, reach="any"), subject.names)
    heard = TapedTraining(subject.fresh(), subject.data, defense, 1, True, 0, subject.device)
    assert heard.tape.epochs_heard == 0
    assert isinstance(heard.federation, Annealed)
    assert heard.federation.configure_optimizers().defaults["weight_decay"] == 0.25
    assert not defense.keeps_last_epoch


class ReadsAnything(TrainingDefense):
    """A user's defence, which may have kept the true labels that `adapt` was shown."""


@pytest.mark.parametrize(("other", "epsilon"), [(NarrowEmbedding(), 2), (ReadsAnything(), None)])
def test_an_epsilon_is_given_only_where_it_is_known_to_hold(other, epsilon):
    bottoms, top, *_ = linear(WEIGHTS)
    defense = [other, LabelDP(epsilon=2)]
    record = audit_inference(
        bottoms, top, TRAINING, TRAINING_LABELS, defense=defense, attacks={"norm": Norm()}
    )
    assert record.metrics["epsilon"] == epsilon
    assert record.config["defense"]["LabelDP"]["epsilon"] == 2


def test_nothing_of_a_dropped_party_reaches_the_model():
    scrambled = TRAINING | {"shop": TRAINING["shop"].flip(0) * 100}
    defense = [Dropping(["shop"]), IsotropicNoise()]
    setup, victim = under(defense)
    _, other = under(defense, subject_of(scrambled))
    assert torch.equal(victim.top(victim.embeddings), other.top(other.embeddings))
    assert [client.name for client in victim.clients] == ["bank", "phone", "post"]
    assert setup.scope.dropped == ["shop"]


class Scoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 1)

    def forward(self, joined):
        return self.linear(joined).sigmoid()


def test_shared_bottoms_below_a_sigmoid_are_proved_and_exported(tmp_path):
    def parts():
        return SimpleNamespace(bottoms=nn.ModuleList([nn.Linear(4, 4)] * 4), top=Scoring())

    torch.manual_seed(0)
    given = parts()
    features = list(FEATURES.values())
    record = audit(
        list(given.bottoms),
        given.top,
        features,
        LABELS,
        outputs="probabilities",
        training_features=list(TRAINING.values()),
        training_labels=TRAINING_LABELS,
        threat=Threat(corrupt=1, beta=0.001, queries=30),
        defense=[CertifiedTraining(learning_rate=0.1), IsotropicNoise()],
        rounds=1,
        certify=True,
        export=tmp_path,
    )
    assert record.metrics["certified_accuracy"] > record.metrics["clean_accuracy"] / 2
    right = load_model(tmp_path, parts()).predict(features) == LABELS
    assert right.double().mean() == pytest.approx(record.metrics["clean_accuracy"])


def test_an_export_in_float64_with_added_layers_is_loaded_by_names_and_audited_again(tmp_path):
    def parts():
        bottoms, top, *_ = linear(WEIGHTS)
        return SimpleNamespace(bottoms=nn.ModuleDict(bottoms).double(), top=top.double())

    def audited(bottoms, top, **settings):
        return audit_federation(
            bottoms,
            top,
            {name: FEATURES[name].double() for name in bottoms},
            LABELS,
            training_features={name: TRAINING[name].double() for name in bottoms},
            training_labels=TRAINING_LABELS,
            threat={"reach": "bounded", "corrupt": 1, "queries": 10, "trusted": ["bank", "phone"]},
            **QUICK,
            **settings,
        ).metrics

    given = parts()
    defense = [Dropping(["post"]), NarrowEmbedding(), NoGradients(), CertifiedTraining()]
    first = audited(given.bottoms, given.top, defense=defense, export=tmp_path)
    model = load_model(tmp_path, parts())
    again = audited(dict(zip(FEATURES, model.bottoms, strict=False)), model.top)
    for metric in ("auc", "clean_accuracy", "robust_accuracy", "certified_accuracy"):
        assert again[metric] == pytest.approx(first[metric])
    with pytest.raises(UserError, match="does without 'post'"):
        model.predict(list(FEATURES.values()))


def test_no_model_trains_on_the_rows_for_choosing():
    subject = subject_of()
    frozen, choosing = subject.for_choosing()
    assert np.array_equal(choosing.features[0], subject.held_out_rows().features[0])
    for trained_on in (frozen.training[0], subject.data.train.features[0]):
        assert not np.isin(choosing.features[0][:, 0], trained_on[:, 0]).any()


def test_the_threat_shrinks_with_the_parties():
    scope = Scope({"trusted": ["phone"], "corrupt": 3}, list(FEATURES), built_in=False)
    left = scope.without(Dropping(["bank", "shop"]))
    assert (left.names, left.untrusted, left.threat.corrupt) == (["phone", "post"], (1,), 1)
    assert scope.without(Dropping([1, 2, 4])).untrusted == ()
    with pytest.raises(UserError, match="Did you mean 'shop'"):
        scope.without(Dropping(["shap"]))
    with pytest.raises(UserError, match="drops every party"):
        scope.without(Dropping(list(FEATURES)))


def test_the_evasion_study_attacks_only_the_parties_that_are_left():
    record = audit(
        BOTTOMS,
        TOP,
        FEATURES,
        LABELS,
        training_features=TRAINING,
        training_labels=TRAINING_LABELS,
        threat=Threat(corrupt=3, queries=30),
        defense=[Dropping(["bank", "post"]), NoGradients()],
        rounds=2,
    )
    assert record.details["client_names"] == ["shop", "phone"]


@given(st.text("a1 ,'\"\\${}[]=é", max_size=8))
def test_text_stays_text_in_an_override(text):
    value = OverridesParser.create().parse_override(f"key={spelled([text])}").value()
    assert OmegaConf.to_container(OmegaConf.create(value), resolve=True) == [text]


def test_the_overrides_of_several_fixes_compose():
    names = ["null", "2024", 'Ann\'s "shop"', "${oc.env:HOME}"]
    fixes = [Fix("drop", "", "", {"parties": names}), Fix("bounded_vote", "", "")]
    config, choices = compose(["study=audit", *overrides_for(fixes)])
    assert config["defense"]["drop"]["parties"] == names
    assert config["model"]["width"] == config["defense"]["bounded_vote"]["embedding"]
    assert choices["defense"] == "bounded_vote+drop"


def test_an_audit_with_no_untrusted_party_left_says_so(tmp_path):
    bottoms, top, *_ = linear(WEIGHTS)
    record = audit_federation(
        bottoms,
        top,
        FEATURES,
        LABELS,
        training_features=TRAINING,
        training_labels=TRAINING_LABELS,
        threat={"trusted": ["bank"]},
        defense=[CertifiedTraining(), NoGradients(), Dropping(["shop", "phone", "post"])],
        checks=["evasion", "labels", "membership"],
        output_dir=tmp_path,
        worth=False,
        require=[{"leak_auc": "<=0.6"}, {"robust_accuracy": ">=0.1", "party": "shop"}],
    )
    findings = record.tables["findings"].set_index("check")
    assert record.details["untrusted"] == []
    assert findings.loc["labels", "status"] == "proved safe"
    assert "No untrusted party is left" in findings.loc["labels", "note"]
    assert "held-out rows" in findings.loc["membership", "note"]
    assert findings.loc["features", "status"] == "not tested"
    assert record.metrics["robust_accuracy"] == record.metrics["clean_accuracy"]
    assert record.metrics["passed"]
    assert any("CertifiedTraining is left out" in note for note in record.notes)
    assert "No untrusted party is left" in (tmp_path / "report.html").read_text()


@pytest.fixture
def files(tmp_path):
    """A table for each of three parties, and the settings that read them."""
    tables = {}
    for name in ("bank", "shop", "phone"):
        table = pd.DataFrame(TRAINING[name].numpy(), columns=[f"{name}_{n}" for n in range(4)])
        tables[name] = table.assign(id=range(len(table)))
    tables["bank"]["label"] = np.array(["good", "bad"])[TRAINING_LABELS]
    for name, table in tables.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    settings = ["study=audit", "dataset=parties", "dataset.id=id", "dataset.label=label"]
    settings += ["worth=false", "plots=false", "logger=none"]
    return tables, [*settings, "checks=[membership]"]  # too few rows to train for


@pytest.mark.parametrize(
    ("model", "others", "reader"),
    [("small", "narrow,no_gradients", "own"), ("trees", "none", "trees")],
)
def test_a_command_exports_a_model_that_needs_no_dropped_party(
    model, others, reader, files, tmp_path
):
    tables, settings = files
    every_file = "dataset.files={bank:bank.csv,shop:shop.csv,phone:phone.csv}"

    def run(folder, *overrides):
        command(*settings, *overrides, f"hydra.run.dir={folder}", cwd=tmp_path)
        return read_record(tmp_path / folder)

    defense = [f"defense=[{others},drop]", "defense.drop.parties=[shop]"]
    size = "model.trees=5" if model == "trees" else "model.width=4"
    first = run("first", every_file, f"model={model}", size, *defense, "export=true")
    assert first.details["client_names"] == ["bank", "phone"]
    assert first.details["untrusted"] == ["phone"]
    left = {name: tables[name] for name in ("bank", "phone")}
    assert set(load_model(tmp_path / "first").predict(left)) <= {"good", "bad"}

    export = [f"model={reader}", "model.weights=first"]
    for given_files in (every_file, "dataset.files={bank:bank.csv,phone:phone.csv}"):
        again = run("again", given_files, *export)
        assert again.details["client_names"] == ["bank", "phone"]
        assert again.metrics["clean_accuracy"] == first.metrics["clean_accuracy"]
