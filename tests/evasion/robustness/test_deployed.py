"""Results are about the model as it runs: its precision, its categories, and its clip."""

import copy
import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from tests.evasion.robustness.models import QUICK, audited, table, trained
from vfl_repro import Threat, UserError, audit, audit_federation, evasion, load_model, replay
from vfl_repro.data import Digits
from vfl_repro.data.types import Coding
from vfl_repro.evasion.edits import read_columns
from vfl_repro.evasion.study import CLIP, EVASION
from vfl_repro.support.runtime import seeded


class Autocast(nn.Sequential):
    def forward(self, rows):
        with torch.autocast("cpu", torch.float16):
            return super().forward(rows).float()


class Halved(nn.Module):
    def forward(self, rows):
        return rows.half()


class Noisy(nn.Module):
    def forward(self, rows):
        return rows + 1e-3 * torch.randn_like(rows)


class Centred(nn.Module):
    def forward(self, rows):
        return rows - 0.03 * rows.mean(0)


def quantised(net):
    net.bottoms[1] = torch.ao.quantization.quantize_dynamic(net.bottoms[1], dtype=torch.qint8)


CHANGES = {
    "a top in half precision": lambda net: net.top.bfloat16(),
    "a bottom in half precision": lambda net: net.bottoms[1].half(),
    "autocast": lambda net: setattr(net, "top", Autocast(*net.top)),
    "a bottom in half": lambda net: net.bottoms[1].append(Halved()),
    "a random bottom": lambda net: net.bottoms[1].append(Noisy()),
    "answers that depend on the batch": lambda net: net.bottoms[1].append(Centred()),
    "a quantised bottom": quantised,
}


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
@pytest.mark.parametrize("reason", CHANGES)
def test_nothing_is_proved_of_a_model_that_strays_by_more_than_float32(reason):
    net = copy.deepcopy(trained())
    CHANGES[reason](net)
    record = audited({"beta": 0.01}, net, certify=True, measure_arms=False)
    assert record.metrics["certified_accuracy"] is None
    assert f"no bound for {reason}" in " ".join(record.notes)


def test_a_model_in_float64_is_proved_like_one_in_float32():
    single, double = (
        audited({"beta": 0.1}, net, certify=True, measure_arms=False).metrics["certified_accuracy"]
        for net in (trained(), copy.deepcopy(trained()).double())
    )
    assert single == double > 0.8


def linear(weight, bias=0.0):
    layer = nn.Linear(len(weight[0]), len(weight)).requires_grad_(False)
    layer.weight.copy_(torch.tensor(np.array(weight)))
    layer.bias.fill_(bias)
    return layer


def test_a_replay_decides_in_the_model_s_own_precision(tmp_path):
    """bfloat16 cannot tell 256 from 256.5, so its answer is always the first class."""
    scores = np.linspace(-0.5, -0.4, 8, dtype=np.float32)[:, None]
    top = linear([[0.0], [1.0]], 256)
    given = [nn.Identity()], top, [scores], np.zeros(8, int)
    threat = Threat(corrupt=1, range="value", beta=9, queries=4)
    audit(*given, threat=threat, attack=evasion.Square(), evidence=tmp_path, **QUICK)
    assert replay(tmp_path, [nn.Identity()], top)["flipped"].tolist() == [True] * 8
    assert not replay(tmp_path, [nn.Identity()], top.bfloat16())["flipped"].any()


def lying_shop(shop, bottom):
    """The top adds the shop's score to that of a trusted bank, which is 1 to 2 away from 0."""
    rng = np.random.default_rng(0)
    bank = (rng.choice([-1, 1], 300) * rng.uniform(1, 2, 300))[:, None]
    return audit(
        [nn.Identity(), bottom],
        linear([[0, 0], [1, 1]]),
        [bank[:40], shop[:40]],
        bank[:40, 0] > 0,
        training_features=[bank[40:], shop[40:]],
        threat=Threat(reach="features", corrupt=1, trusted=[1], queries=50),
        certify=True,
        **QUICK,
    ).metrics


@pytest.mark.parametrize("dropped", [0, 1])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_category_stays_one_however_its_columns_were_scaled(scaled, dropped):
    hot = np.eye(5)[np.random.default_rng(1).integers(5, size=300)][:, dropped:]
    effect = np.array([0, 0.8, 0.8, -0.8, -0.8])[dropped:]  # no one town outweighs the bank
    mean, spread = (hot.mean(0), hot.std(0)) if scaled else (0 * effect, 1)
    found = lying_shop((hot - mean) / spread, linear([effect * spread], effect @ mean))
    assert found["robust_accuracy"] == found["certified_accuracy"] == 1


def test_rare_flags_that_never_met_by_chance_can_be_set_together():
    flags = np.zeros((300, 2))
    flags[50:58, 0] = 1
    flags[70:78, 1] = 1
    found = lying_shop(flags, linear([[0.95, 0.95]]))
    assert found["robust_accuracy"] == found["certified_accuracy"] < 0.7


def test_a_rare_flag_does_not_join_the_category_next_to_it():
    hot = np.eye(3)[np.arange(300) % 3]
    rare = np.arange(300) == 1
    (category,) = read_columns(np.column_stack([rare, hot]), codes=False).categories
    assert category.columns.tolist() == [1, 2, 3]


def test_a_table_s_own_coding_keeps_its_rare_and_unseen_values():
    hot = np.eye(4, 3)[[0] * 20 + [1, 3]]
    (category,) = read_columns(hot, codes=False, codings=[Coding(("a", "b", "c"))]).categories
    assert category.patterns.tolist() == np.eye(4, 3).tolist()


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_an_added_clip_proves_without_training_and_is_exported(precision, tmp_path):
    net = copy.deepcopy(trained()).to(precision)
    net.top[0].weight[:, :6] /= 10
    threat = {"reach": "any", "trusted": [2, 3]}
    stated = audited(threat | {"clip": True}, net, certify=True).metrics
    added = audited(threat, net, defense=evasion.Clipping(), certify=True, export=tmp_path).metrics
    exported = load_model(tmp_path, copy.deepcopy(net))
    again = audited(threat, exported, certify=True).metrics
    proved = {found["certified_accuracy"] for found in (stated, added, again)}
    assert proved == {stated["certified_accuracy"]} != {0}
    assert torch.equal(exported.bottoms[0][0].weight, net.bottoms[0][0].weight)


class Pair(nn.Module):
    """For the digits among two clients. The second matters little, unless it sends huge values."""

    def __init__(self):
        super().__init__()
        self.bottoms = nn.ModuleList(nn.Sequential(nn.Flatten(), nn.Linear(32, 10)) for _ in "ab")
        self.top = nn.Linear(20, 10)


@pytest.mark.usefixtures("brief_attacks")
def test_the_audit_proposes_a_clip_and_its_command_keeps_the_promise(run, tmp_path, monkeypatch):
    train = Digits(clients=2, samples=400).load().train
    rows = torch.from_numpy(train.features[0]).flatten(1)
    with seeded(0):
        net = Pair().requires_grad_(False)
    net.bottoms[0][1].weight.copy_((rows.pinverse() @ torch.eye(10)[train.labels]).T)
    net.bottoms[0][1].bias.zero_()
    net.top.weight.copy_(torch.cat([torch.eye(10), 0.01 * torch.eye(10)], dim=1))
    net.top.bias.zero_()
    save_model(net, tmp_path / "net.safetensors")
    monkeypatch.setitem(vars(EVASION), "fixes", (EVASION.fixes[0], CLIP))
    monkeypatch.setattr("vfl_repro.auditing.fixes.Trials.alone", lambda _: None)
    monkeypatch.setattr("vfl_repro.auditing.plan.Search.can_go_alone", lambda _: False)
    record = run(
        *("study=audit", "dataset.clients=2", "dataset.samples=400", "threat.trusted=[1]"),
        *("model=own", f"model.network._target_={__name__}.Pair", "checks=[evasion]"),
        *(f"model.weights='{tmp_path}/net.safetensors'", "betas=[]", "examples=0"),
        *("threat.queries=8", "worth=false"),
    )
    finding = record.tables["findings"].set_index("id").loc["any 1"]
    assert (finding["value"], finding["fix"]) == (0, "defense=clip")
    fixed = run(*shlex.split(finding["command"])[1:]).metrics
    proved = fixed["certified_accuracy"] / fixed["clean_accuracy"]  # of the correct decisions
    assert finding["fix_proved"] == pytest.approx(proved)
    assert fixed["certified_accuracy"] > 0.5


class CodesAndNumbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3, sparse=True)
        self.layer = nn.Linear(1, 3)

    def forward(self, code, number):
        return self.table(code) + self.layer(number)


@pytest.mark.parametrize("kind", ["AdversarialTraining", "CertifiedTraining", "BoundedVote"])
@pytest.mark.usefixtures("brief_attacks")
def test_every_defence_trains_bottoms_with_tables_and_several_inputs(kind):
    def shares(rows, seed):
        (first, second, third), labels = table(rows, seed)
        named = {"code": second[:, 1].astype(int), "number": second[:, :1]}
        return [first[:, 1].astype(int), named, (third[:, 1].astype(int), third[:, :1])], labels

    with seeded(0):
        bottoms = [nn.Embedding(10, 3), CodesAndNumbers(), CodesAndNumbers()]
        top = nn.Linear(9, 3)
    features, labels = shares(300, 0)
    found = audit_federation(
        *(bottoms, top, *shares(40, 1)),
        training_features=features,
        training_labels=labels,
        defense=getattr(evasion, kind)(length=0.1, learning_rate=0.05, batch_size=64),
        threat={"corrupt": 1, "reach": "bounded", "queries": 8, "trusted": [1, 3]},
        checks=["evasion"],
        betas=[],
        examples=0,
    ).metrics
    assert found["robust_accuracy"] > 0.7


@pytest.mark.parametrize(("corrupt", "suggested"), [(1, True), (2, False)])
def test_a_vote_is_suggested_only_where_it_has_a_majority(corrupt, suggested):
    net = copy.deepcopy(trained())
    net.top.insert(1, nn.Mish())
    with pytest.raises(UserError, match="needs a bound") as refusal:
        audited({"corrupt": corrupt}, net, defense=evasion.CertifiedTraining())
    assert ("bounded_vote" in str(refusal.value)) == suggested
