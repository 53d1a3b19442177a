from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests import soak
from tests.evasion.toy import attack_all, attacker, same, toy_threat, toy_victim
from vfl_repro import UserError, evasion
from vfl_repro.evasion import Corner, LabelSearch, Nes, SignHunter, Square, WhiteBox
from vfl_repro.evasion.top import Inputs, Queries, Top

ATTACKS = [Nes, SignHunter, Square, Corner, LabelSearch, WhiteBox]
DEFENSES = [
    evasion.Smoothing,
    evasion.InferenceDropout,
    partial(evasion.ManifoldProjection, steps=30),
    evasion.ReplyNoise,
    evasion.LabelOnly,
    evasion.RepeatGuard,
    partial(evasion.RepeatGuard, refuse=False),
]


@pytest.mark.parametrize(
    "attack", [SignHunter(), Square(), Corner(), WhiteBox(), Nes(momentum=1.0, step=1.0)]
)
def test_an_attack_reaches_the_known_optimum_of_a_linear_model(attack):
    victim = toy_victim(samples=60, classes=2)
    linear = victim.top.model[0]
    top = nn.Linear(linear.in_features, 1, bias=False).requires_grad_(False)
    top.weight.copy_(linear.weight[:1])
    margins = top(victim.embeddings).squeeze(1)
    victim = replace(victim, top=Top(top), labels=(margins > 0).long().numpy())
    runner = attacker(victim, attack, threat=toy_threat(queries=soak.size(500, 1500)))
    columns = victim.columns(runner.arms.members(1))
    own = victim.embeddings[:, columns]
    reach = 0.1 * (own.amax(1) - own.amin(1)) * top.weight[0, columns].abs().sum()
    possible = (margins.abs() < reach).numpy()
    found = attack_all(runner).success
    assert 10 < possible.sum() < 50
    assert not (found & ~possible).any()
    assert found.sum() >= possible.sum() - isinstance(attack, Nes)


def test_the_corner_prior_carries_over_to_new_samples_but_not_to_a_new_run():
    victim = toy_victim(samples=200)
    attack = Corner()
    threat = toy_threat(queries=3)
    cold = attacker(victim, attack, threat=threat).outcomes(1, np.arange(190, 200))
    taught = attacker(victim, attack, threat=threat)
    for batch in np.split(np.arange(190), 19):
        taught.outcomes(1, batch)
    warm = taught.outcomes(1, np.arange(190, 200))
    assert warm.success.sum() > cold.success.sum()
    assert same(cold, attacker(victim, attack, threat=threat).outcomes(1, np.arange(190, 200)))


def test_label_search_reads_only_labels():
    plain = attack_all(attacker(toy_victim(samples=100), LabelSearch()))
    assert plain.success.mean() > 0.2
    hidden = attacker(toy_victim(samples=100), LabelSearch(), evasion.LabelOnly())
    assert same(plain, attack_all(hidden))


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize("kind", ATTACKS)
def test_every_attack_runs_against_every_defence_and_repeats_itself(kind, defense):
    victim = toy_victim()
    threat = toy_threat(queries=45, beta=0.5)
    state = torch.get_rng_state()
    first, second = (attack_all(attacker(victim, kind(), defense(), threat)) for _ in range(2))
    assert same(first, second)
    assert first.queries.max() <= 45
    assert first.success.any()
    assert torch.equal(state, torch.get_rng_state())


def test_a_randomised_server_is_judged_on_a_fresh_query():
    # With no room to perturb, some of 100 noisy replies are wrong, but few single ones are.
    server = evasion.ReplyNoise(sigma=1.0)
    threat = toy_threat(beta=0.0)
    found = attack_all(attacker(toy_victim(samples=200), SignHunter(), server, threat))
    assert (found.queries == 100).all()
    assert 0 < found.success.mean() < 0.3


@pytest.mark.parametrize("refuse", [True, False])
def test_the_repeat_guard_catches_near_queries_of_one_sample(refuse):
    victim = toy_victim(samples=2)
    server = evasion.RepeatGuard(radius=0.1, refuse=refuse)
    server.deploy(victim.top, victim.training, torch.Generator())
    inputs = Inputs(victim.top, victim.embeddings, torch.arange(3))
    server.begin(inputs)
    offsets = torch.tensor([0.0, 0.01, 5.0]).view(1, 3, 1).expand(1, 3, 3)
    first, near, far = server.reply(Queries(inputs, torch.tensor([0]), offsets))
    assert near.isnan().all() if refuse else torch.equal(near, first)
    assert far.isfinite().all()
    assert not torch.equal(far, first)
    assert server.reply(Queries(inputs, torch.tensor([1]), offsets[:, 1:2])).isfinite().all()


def test_dropout_uses_the_tops_own_layers_and_leaves_the_model_alone():
    victim = toy_victim(samples=100)
    first, activation, last = victim.top.model
    net = nn.Sequential(first, activation, nn.Dropout(0.5), last).eval()
    victim = replace(victim, top=Top(net))
    runner = attacker(victim, Nes(), evasion.InferenceDropout(0.5))
    assert (runner.predictions != victim.labels).any()
    assert (runner.undefended_predictions() == victim.labels).all()


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (Nes, {"population": 5}, "attack.population=5 must be even"),
        (Nes, {"update": "sing"}, "attack.update=sing is not known.*Did you mean 'sign'"),
        (Square, {"share": 0}, "attack.share=0 is not valid. Use a number above 0 and at most 1"),
        (evasion.InferenceDropout, {"rate": 1}, "defense.rate=1 is not valid.*below 1"),
        (evasion.CertifiedTraining, {"reach": "all"}, "defense.reach=all is not known"),
        (evasion.Threat, {"corrupt": True}, "threat.corrupt=True is not valid"),
        (evasion.Threat, {"trusted": ["bank", 0]}, "threat.trusted=0 is not valid"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(kind, given, message):
    with pytest.raises(UserError, match=message):
        kind(**given)
