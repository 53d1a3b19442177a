import copy

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

from tests import soak
from tests.evasion.robustness.models import NAMES, audited, table, trained
from vfl_repro import Threat, UserError, audit, bandits
from vfl_repro.evasion import Corner, LabelSearch, Nes, SignHunter, Square, WhiteBox
from vfl_repro.evasion.edits import Editor, read_columns

ATTACKS = [Nes, SignHunter, Square, Corner, LabelSearch, WhiteBox]
BANDITS = ["EmpiricalMaxTS", "ThompsonSampling", "LinearTS", "Greedy", "Ucb", "RandomArm"]
THREATS = {
    "any": {"reach": "any", "clip": True},
    "features": {"reach": "features"},
    "value": {"range": "value", "beta": 0.6},
}


def rescaled(factor):
    net = copy.deepcopy(trained())
    net.bottoms[1][0].weight *= factor
    net.bottoms[1][0].bias *= factor
    net.top[0].weight[:, 6:12] /= factor
    return net


@pytest.mark.parametrize(("kind", "threat"), soak.crossed(ATTACKS, THREATS))
def test_every_attack_works_and_a_client_s_units_change_nothing(kind, threat):
    settings = {"attack": kind(), "bandit": bandits.FixedArm(clients=[1, 2]), "batch_size": 20}
    first, second = (
        audited(THREATS[threat] | {"corrupt": 2}, rescaled(factor), **settings)
        for factor in (1, 100)
    )
    assert first.metrics["asr"] > 0.3
    assert first.rounds["successes"].equals(second.rounds["successes"])
    # Rounding can settle a tie between two queries the other way.
    assert first.metrics["queries"] == pytest.approx(second.metrics["queries"], rel=0.02)


@pytest.mark.parametrize(
    "threat", [*THREATS.values(), {"corrupt": 2, "beta": 0.05}], ids=[*THREATS, "shared"]
)
@pytest.mark.usefixtures("brief_attacks")
def test_units_change_no_certificate_except_under_the_paper_s_bound(threat):
    first, second = (audited(threat, rescaled(factor), certify=True) for factor in (1, 100))
    assert first.tables["samples"].equals(second.tables["samples"]) == ("corrupt" not in threat)


class Seen(nn.Module):
    calls = []  # noqa: RUF012 (shared with the copies that an audit makes)

    def forward(self, rows):
        self.calls.append(rows.detach().clone())
        return rows


def rows_seen(threat, net, attack):
    class Watched(type(attack)):
        def run(self, oracle, generator):
            Seen.calls.clear()
            final = super().run(oracle, generator)
            seen.extend(Seen.calls)
            return final

    seen = []
    audited(threat, net, attack=Watched(), bandit=bandits.FixedArm(0))
    return torch.cat(seen).numpy()


@pytest.mark.parametrize("kind", [Nes, Square, WhiteBox])
def test_a_bottom_gets_only_valid_features(kind):
    net = copy.deepcopy(trained())
    net.bottoms[0].insert(0, Seen())
    rows = rows_seen({"reach": "features"}, net, kind())
    known = table(300, 0)[0][0]
    own = table(40, 1)[0][0][:, 0]
    assert set(rows[:, 1]) <= set(range(10))
    assert set(map(tuple, rows[:, 2:])) == set(map(tuple, np.eye(3)))
    assert min(known[:, 0].min(), own.min()) <= rows[:, 0].min()
    assert rows[:, 0].max() <= max(known[:, 0].max(), own.max())
    assert not np.isin(rows[:, 0], own).all()


def test_under_any_the_top_gets_only_what_the_clip_accepts():
    net = copy.deepcopy(trained())
    known = torch.cat(
        [b(torch.tensor(x)) for b, x in zip(net.bottoms, table(300, 0)[0], strict=True)], 1
    )
    net.top.insert(0, Seen())
    rows = rows_seen({"reach": "any", "clip": True}, net, Square())
    (low, high) = known.aminmax(dim=0)
    assert (rows >= low.numpy() - 1e-5).all()
    assert (rows <= high.numpy() + 1e-5).all()
    assert rows[:, :6].max(0) == pytest.approx(high[:6].numpy(), abs=1e-5)
    assert rows_seen({"reach": "any", "clip": False}, net, Square()).max() > 100 * high.max()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_a_share_limits_numbers_and_zero_changes_nothing(form):
    known = table(300, 0)[0][0]
    clean = torch.tensor(table(40, 1)[0][0])
    editor = Editor(read_columns(form(known), codes=False), clean, share=0.25)
    everyone = torch.arange(40)
    ones = torch.ones(40, 6)
    assert torch.equal(editor.edit(everyone, 0 * ones), clean)
    for sign in (-1, 1):
        moved = (editor.edit(everyone, sign * ones) - clean).abs().amax(0)
        assert moved[:2].tolist() == pytest.approx([np.ptp(known[:, 0]) / 4, 2])


def test_scaled_integers_and_missing_categories_stay_as_the_data_has_them():
    rng = np.random.default_rng(0)
    ages = (rng.integers(18, 80, 500) - 41.3) / 7.7
    kinds = np.eye(4)[rng.integers(4, size=500)]
    known = np.column_stack([ages, kinds[:, :3], np.eye(2)[rng.integers(2, size=500)]])
    clean = torch.tensor(known, dtype=torch.float32)
    editor = Editor(read_columns(clean.numpy(), codes=False), clean, share=1)
    points = torch.tensor(rng.uniform(-1, 1, (500, sum(editor.widths))))
    rows = editor.edit(torch.arange(500), points)
    for part in (slice(0, 1), slice(1, 4), slice(4, 6)):
        assert set(map(tuple, rows[:, part].tolist())) <= set(map(tuple, clean[:, part].tolist()))
        assert (rows[:, part] != clean[:, part]).any(1).float().mean() > 0.4


@pytest.mark.usefixtures("brief_attacks")
def test_a_code_in_the_middle_of_a_table_is_found():
    bottoms = [nn.Embedding.from_pretrained(9 * torch.eye(7)[:, 3:4]) for _ in range(2)]
    top = nn.Linear(2, 2).requires_grad_(False)
    top.weight[:] = torch.tensor([[0.0, 0], [1, 1]])
    top.bias[:] = torch.tensor([1.0, 0])
    codes = np.arange(28) % 7
    given = bottoms, top, [codes, codes], codes == 3
    threat = Threat(corrupt=1, reach="features", queries=200)
    settings = {"rounds": 2, "measure_arms": True, "training_features": [codes, codes]}
    record = audit(*given, threat=threat, attack=Square(), **settings)
    assert record.tables["classes"]["robust_accuracy"].tolist() == [0, 1]
    with pytest.raises(UserError, match="client 1's bottom passes none"):
        audit(*given, threat=threat, attack=WhiteBox())


@pytest.mark.parametrize(("bandit", "trusted"), soak.crossed(BANDITS, [[2], ["shop"]]))
def test_no_bandit_corrupts_a_trusted_client(bandit, trusted):
    threat = {"trusted": trusted, "reach": "any", "queries": 22}
    record = audited(threat, bandit=getattr(bandits, bandit)(), rounds=8, measure_arms=True)
    assert set(record.rounds["clients"]) <= set(record.tables["arms"]["clients"]) == {"1", "3"}


def test_a_fixed_arm_keeps_the_clients_numbers():
    record = audited({"trusted": "bank"}, bandit=bandits.FixedArm(clients=[3]), measure_arms=False)
    assert record.metrics["best_client_names"] == ["phone"]
    with pytest.raises(UserError, match=r"names a client in threat\.trusted"):
        audited({"trusted": "bank"}, bandit=bandits.FixedArm(clients=[1]))


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        ({"trusted": NAMES}, "lists every client"),
        ({"trusted": ["shpo"]}, "'shpo', which is not a client.*Did you mean 'shop'"),
        ({"trusted": [0]}, "whole number of at least 1"),
        ({"trusted": [4]}, "from 1 to 3"),
        ({"trusted": [1, "shop"], "corrupt": 2}, "leaves only 1 of 3"),
        ({"reach": "all"}, "bounded, any, features"),
        ({"reach": "features", "share": 2}, "at most 1"),
        ({"reach": "any", "clamp": True}, "protocol=strict"),
    ],
)
def test_a_threat_that_cannot_be_is_refused(threat, message):
    with pytest.raises(UserError, match=message):
        audited(threat)


def test_stored_outcomes_follow_the_training_range():
    def asr(rows):
        known = [x[:rows] for x in table(300, 0)[0]]
        settings = {"training_features": known, "training_labels": None, "store": True}
        return audited({"range": "value", "beta": 1}, attack=Square(), **settings).metrics["asr"]

    assert asr(1) < asr(300)
