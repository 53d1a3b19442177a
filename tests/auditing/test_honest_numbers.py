"""Each ASR comes with what is needed to read it: its floor, its classes, its ties, its doubts."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

from tests.auditing.models import Around, plain_model, quick_audit, with_client
from vfl_repro import Threat, UserError, audit
from vfl_repro.analysis.console import print_result
from vfl_repro.analysis.report import run_report
from vfl_repro.evasion import Attack, ReplyNoise, Server, WhiteBox
from vfl_repro.evasion.rounds import campaign
from vfl_repro.evasion.top import Top


def scored(logits, weights=(1.0,)):
    """Client m sends its share of the logit and a constant 10, so that ε is about 10 β."""
    share = torch.stack(
        [torch.as_tensor(logits) / sum(weights), torch.full((len(logits),), 10.0)], 1
    )
    top = nn.Linear(2 * len(weights), 1, bias=False).requires_grad_(False)
    top.weight[0] = torch.tensor([[weight, 0] for weight in weights]).flatten()
    clients = len(weights)
    return {
        "bottoms": [nn.Identity()] * clients,
        "top": top,
        "features": [share] * clients,
        "labels": np.greater(logits, 0),
    }


def lone(beta, **changes):
    return Threat(**{"corrupt": 1, "beta": beta, "queries": 12, **changes})


@pytest.mark.parametrize("goal", ["untargeted", "targeted"])
def test_the_floor_of_a_noisy_server_is_its_gaussian_tail(goal):
    model, noise = scored([1.0] * 60 + [-2.0] * 60), ReplyNoise(1.0)
    record = quick_audit(model, threat=lone(0.5, goal=goal), defense=noise, batch_size=120)
    classes, tails = record.tables["classes"], norm.sf(np.array([2, 1]) / 2**0.5)
    assert classes["asr_floor"].tolist() == pytest.approx(tails, abs=0.03)
    overall = np.average(classes["asr_floor"], weights=classes["attacked"])
    assert record.metrics["asr_floor"] == pytest.approx(overall)
    assert record.metrics["asr"] > overall + 0.3


def test_a_defence_that_hides_its_noise_is_found_out():
    class Undeclared(Server):
        def reply(self, queries):
            return torch.rand(self.scores(queries).shape, generator=self.generator).log()

    record = quick_audit(plain_model(), defense=Undeclared(), store=False)
    assert record.metrics["asr_floor"] > 0
    assert "does not set `randomised`" in " ".join(record.notes)


def test_the_rare_class_shows_in_the_record_the_console_and_the_report(tmp_path, capsys):
    model = scored([-9.0] * 36 + [0.5] * 3 + [-9.0])
    model["labels"][-1] = True
    record = quick_audit(model, threat=lone(0.1), batch_size=40)
    classes = record.tables["classes"]
    assert (record.metrics["asr"], record.metrics["asr_floor"]) == (3 / 39, 0)
    assert classes[
        ["samples", "clean_accuracy", "attacked", "asr", "best_asr"]
    ].values.tolist() == [
        [36, 1, 108, 0, 0],
        [4, 0.75, 9, 1, 1],
    ]
    print_result(record, tmp_path)
    for view in (capsys.readouterr().out, run_report(record)):
        assert "ASR with no perturbation" in view
        assert "1.000 [0.439, 1.000]" in view  # three samples, however often they came


@pytest.mark.parametrize(
    ("weights", "beta", "ties", "text"),
    [
        ((1.0, 0.0, 0.0), 0.2, 0, "The most exposed: client 1,"),
        ((1.0, 1.0, 0.0), 0.2, 1, "1 other set is tied"),
        ((1.0, 1.0, 0.0), 0.001, 2, "all are tied"),
    ],
)
@pytest.mark.usefixtures("brief_attacks")
def test_ties_are_reported(weights, beta, ties, text):
    record = quick_audit(scored([1.0, -1.0] * 15, weights), threat=lone(beta))
    assert record.metrics["best_ties"] == ties == record.tables["arms"]["tied"].sum() - 1
    assert text in run_report(record)


class SlowStarter(Attack):
    """Does nothing for its first three batches, and then tries the two corners."""

    has_memory = True

    def reset(self):
        self.batches = 0

    def run(self, oracle, generator):
        self.batches += 1
        corner = torch.ones_like(oracle.embeddings) * (self.batches > 3)
        oracle.query(oracle.active(), torch.stack([corner, -corner], 1))
        return corner


@pytest.mark.parametrize("seed", range(4))
def test_an_arm_that_met_the_attack_while_it_was_weak_can_still_be_the_most_exposed(
    seed, monkeypatch
):
    model = scored(np.linspace(0.01, 2, 300, dtype=np.float32), (1.0, 0.7, 0.4))
    settings = {"threat": lone(0.16), "attack": SlowStarter(), "rounds": 8, "seed": seed}
    record = audit(**model, **settings)
    assert record.metrics["best_clients"] == [1]
    assert record.metrics["best_asr"] == pytest.approx(0.75, abs=0.1)
    monkeypatch.setattr(campaign, "play_off", lambda *_: 0)
    without = audit(**model, **settings)
    assert without.rounds.equals(record.rounds)
    assert without.metrics["queries"] == record.metrics["queries"]


def test_a_threat_that_allows_no_movement_is_refused_or_noted():
    scores = plain_model() | {"bottoms": [nn.Linear(4, 1)] * 3, "top": nn.Linear(3, 3)}
    with pytest.raises(UserError, match=r"allows no movement.*Raise threat.corrupt"):
        quick_audit(scores, threat=lone(0.5))
    one_narrow = with_client(scores | {"top": nn.Linear(9, 3)}, 1, nn.Identity())
    one_narrow = with_client(one_narrow, 3, nn.Identity())
    assert "Through client 2 the threat" in " ".join(
        quick_audit(one_narrow, threat=lone(0.5)).notes
    )
    dead = plain_model() | {"bottoms": [Around(None, lambda _, x: 0 * x[:, :3])] * 3}
    assert "clients 1+2, 1+3, 2+3 the threat allows no" in " ".join(quick_audit(dead).notes)
    assert "beta=0 allows no movement" in " ".join(quick_audit(scores, threat=lone(0)).notes)


def test_a_model_no_better_than_the_largest_class_gets_a_note(run):
    model = scored([-1.0] * 40) | {"labels": np.arange(40) < 5}
    assert "no better than always" in " ".join(quick_audit(model, threat=lone(0.01)).notes)
    assert "largest class" not in " ".join(quick_audit(plain_model()).notes)
    drowned = ["defense=reply_noise", "defense.sigma=1e6", "rounds=1", "threat.queries=22"]
    assert "largest class" in " ".join(run(*drowned, "plots=false").notes)


def test_the_white_box_attack_refuses_a_top_without_gradients():
    model = plain_model()
    model["top"] = Around(model["top"], lambda top, x: top(x.detach()))
    with pytest.raises(UserError, match="needs gradients"):
        quick_audit(model, attack=WhiteBox())


def test_a_masked_class_is_never_predicted():
    scores = Top(nn.Identity())(torch.tensor([[0.0, -torch.inf, 1.0]]))
    assert scores.exp()[0].tolist() == pytest.approx([0.269, 0, 0.731], abs=1e-3)
