import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import soak
from tests.evasion.toy import attack_all, attacker, same, toy_threat, toy_victim
from vfl_repro import Threat, UserError
from vfl_repro.evasion import Attack, Corner, LabelSearch, Nes, SignHunter, Square, WhiteBox
from vfl_repro.evasion.oracle import ThreatViolationError
from vfl_repro.evasion.threat import Box

ATTACKS = [Nes, SignHunter, Square, Corner, LabelSearch, WhiteBox]


class Scripted(Attack):
    def __init__(self, script):
        self.script = script

    def run(self, oracle, generator):
        self.script(oracle)
        return torch.zeros_like(oracle.embeddings)


@pytest.mark.parametrize("kind", ATTACKS)
@settings(max_examples=soak.size(4, 10))
@given(
    seed=st.integers(0, 50),
    goal=st.sampled_from(["targeted", "untargeted"]),
    corrupt=st.integers(1, 3),
    beta=st.sampled_from([0.0, 0.02, 0.2]),
    budget=st.integers(22, 90),
    chunk=st.sampled_from([7, 64]),
)
def test_what_the_top_model_receives_obeys_the_threat_model(
    kind, seed, goal, corrupt, beta, budget, chunk
):
    victim = toy_victim(seed, samples=9, recorded=True)
    threat = toy_threat(goal=goal, corrupt=corrupt, beta=beta, queries=budget)
    runner = attacker(victim, kind(), threat=threat, chunk=chunk)
    victim.top.model.calls.clear()
    outcomes = attack_all(runner, arm=2)

    assert max(len(call) for call in victim.top.model.calls) <= chunk
    rows = torch.cat(victim.top.model.calls)
    columns = victim.columns(runner.arms.members(2))
    honest = [column for column in range(rows.shape[1]) if column not in columns]
    # Each row is recognised by its honest columns, which must be bit for bit a sample's own.
    matches = (rows[:, None, honest] == victim.embeddings[None, :, honest]).all(2)
    assert (matches.sum(1) == 1).all()
    assert matches.sum(0).tolist() == outcomes.queries.tolist()
    assert outcomes.queries.max() <= budget

    owners = matches.int().argmax(1)
    clean = victim.embeddings[owners][:, columns]
    bound = beta * (clean.amax(1) - clean.amin(1))
    assert ((rows[:, columns] - clean).abs().amax(1) <= bound + 1e-6).all()

    goals = torch.as_tensor(threat.goals(victim.labels, victim.classes, 0))[owners]
    reached = (victim.top.model.net(rows).argmax(1) == goals) == threat.targeted
    assert (matches & reached[:, None]).any(0).tolist() == outcomes.success.tolist()


def zeros(oracle, copies=1, extra_columns=0):
    return torch.zeros(1, copies, len(oracle.columns) + extra_columns)


FIRST = torch.tensor([0])
CHEATS = {
    "one call over the budget": lambda o: o.query(FIRST, zeros(o, 101)),
    "many calls over the budget": lambda o: [o.query(FIRST, zeros(o, 10)) for _ in range(11)],
    "a sample named twice": lambda o: o.query(FIRST.repeat(2), zeros(o, 60).repeat(2, 1, 1)),
    "beyond the bound": lambda o: o.query(FIRST, zeros(o) + 1.001),
    "NaN": lambda o: o.query(FIRST, zeros(o) + torch.nan),
    "honest columns": lambda o: o.query(FIRST, zeros(o, extra_columns=3)),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_an_attack_that_breaks_the_threat_model_is_stopped(cheat):
    with pytest.raises(ThreatViolationError):
        attack_all(attacker(toy_victim(), Scripted(CHEATS[cheat])))


def test_changing_what_the_oracle_shows_gains_nothing():
    def tamper(oracle):
        oracle.epsilon *= 1000
        oracle.goals += 1
        oracle.embeddings += 1000
        oracle.query(oracle.active(), torch.ones_like(oracle.embeddings).unsqueeze(1))

    runner = attacker(toy_victim(), Scripted(tamper), threat=toy_threat(beta=1e-6))
    assert not attack_all(runner).success.any()


def test_a_black_box_attack_gets_no_gradients():
    def look(oracle):
        assert not hasattr(oracle, "traced_scores")
        with torch.enable_grad():
            assert not oracle.query(FIRST, zeros(oracle).requires_grad_()).loss.requires_grad

    assert attack_all(attacker(toy_victim(), Scripted(look))).queries[0] == 1


def test_repeated_queries_all_count():
    once = attack_all(attacker(toy_victim(), SignHunter(), threat=toy_threat(queries=25)))
    four = attack_all(attacker(toy_victim(), SignHunter(), threat=toy_threat(repeats=4)))
    assert (four.queries == 4 * once.queries).all()


@pytest.mark.parametrize("loss", ["margin", "cross_entropy"])
@settings(max_examples=soak.size(2, 5))
@given(seed=st.integers(0, 50))
def test_nes_estimate_agrees_with_autograd(loss, seed):
    victim = toy_victim(seed, samples=6, classes=2)
    found = {}
    nes = Nes(population=6000, sigma=0.01, loss=loss)

    def estimate(oracle):
        start = torch.zeros_like(oracle.embeddings)
        found["estimate"] = nes.estimate(oracle, oracle.active(), start, torch.Generator())
        found["epsilon"] = oracle.epsilon
        found["columns"] = oracle.columns

    attack_all(attacker(victim, Scripted(estimate), threat=toy_threat(queries=6000)))
    rows = victim.embeddings.clone().requires_grad_()
    labels = torch.as_tensor(victim.labels)
    scores = victim.top.model(rows).log_softmax(1)
    each = torch.arange(6)
    (scores[each, labels] - (loss == "margin") * scores[each, 1 - labels]).sum().backward()
    true = rows.grad[:, found["columns"]] * found["epsilon"][:, None]
    assert ((found["estimate"] - true).norm(dim=1) < 0.2 * true.norm(dim=1)).all()


@pytest.mark.parametrize("kind", [Nes, SignHunter, Square, WhiteBox])
def test_one_run_gives_the_outcomes_of_every_smaller_budget(kind):
    long = attack_all(attacker(toy_victim(), kind(), threat=toy_threat(queries=300)))
    for budget in (22, 42, 43, 100):
        short = attack_all(attacker(toy_victim(), kind(), threat=toy_threat(queries=budget)))
        assert (short.success == (long.success & (long.queries <= budget))).all()


@pytest.mark.parametrize("kind", [Nes, SignHunter, Square, WhiteBox])
def test_outcomes_depend_on_neither_batch_nor_chunk_nor_fast_path(kind):
    plain = attack_all(attacker(toy_victim(), kind(), fast=False))
    assert 0 < plain.success.mean() < 1
    assert same(plain, attack_all(attacker(toy_victim(), kind())))
    assert same(plain, attack_all(attacker(toy_victim(), kind(), chunk=5)))
    alone = attacker(toy_victim(), kind()).outcomes(1, np.array([17]))
    assert alone.queries[0] == plain.queries[17]


def test_a_budget_below_one_step_is_refused():
    with pytest.raises(UserError, match="at least 22"):
        attacker(toy_victim(), Nes(), threat=toy_threat(queries=21))


def test_the_oracle_allows_what_the_threat_says():
    class Still(Threat):
        def allowance(self, own, company):
            return Box(own, beta=0.0)

    victim = toy_victim()
    assert attack_all(attacker(victim, Nes(), threat=Threat(beta=1, queries=50))).success.any()
    assert not attack_all(attacker(victim, Nes(), threat=Still(beta=1, queries=50))).success.any()
