import logging
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import soak
from vfl_repro import UserError
from vfl_repro.bandits import (
    Arms,
    EmpiricalMaxTS,
    FixedArm,
    Greedy,
    LinearTS,
    RandomArm,
    ThompsonSampling,
    Ucb,
)
from vfl_repro.bandits.simulation import GaussianArms, simulate

LEARNERS = [EmpiricalMaxTS, ThompsonSampling, Ucb, Greedy, LinearTS]
sizes = st.integers(1, 9).flatmap(lambda m: st.tuples(st.just(m), st.integers(1, m)))


def started(bandit, clients, corrupt, seed=0):
    bandit.start(Arms(clients, corrupt), np.random.default_rng(seed))
    return bandit


def play(bandit, reward, rounds):
    played = []
    for _ in range(rounds):
        arm = bandit.choose()
        played.append(bandit.arms.members(arm))
        bandit.observe(arm, reward(played[-1]))
    return played


@given(sizes)
def test_arms_are_numbered_in_lexicographic_order(size):
    arms = Arms(*size)
    listed = list(combinations(range(size[0]), size[1]))
    assert [arms.members(arm) for arm in range(arms.count)] == listed
    assert [arms.number(members) for members in listed] == list(range(len(listed)))


def test_arm_5_is_clients_1_and_7():
    assert started(FixedArm(clients=[7, 1]), 7, 2).choose() == 5


def test_one_client_needs_no_list():
    assert started(FixedArm(clients=3), 7, 1).choose() == 2


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (EmpiricalMaxTS, {"warmup": True}, "bandit.warmup=True is not valid. Use a whole number"),
        (ThompsonSampling, {"posterior": "sd"}, "Use one of: variance, std"),
        (LinearTS, {"noise": 0}, "bandit.noise=0 is not valid. Use a number above 0"),
        (Greedy, {"trials": "5"}, "bandit.trials=5 is not valid"),
        (FixedArm, {"clients": [0, 1]}, "bandit.clients=.* at least 1"),
    ],
)
def test_a_bad_setting_is_refused_at_once(kind, settings, message):
    with pytest.raises(UserError, match=message):
        kind(**settings)


def test_competitive_set_matches_an_example_worked_by_hand():
    bandit = started(EmpiricalMaxTS(warmup=7), 5, 1)
    rewards = [(0, 0.4), (0, 0.6), (1, 0.9), (2, 0.2), (2, 0.7), (3, 0.6), (3, 0.1)]
    for arm, reward in rewards:
        bandit.observe(arm, reward)
    # t = 8, so an arm needs 7/5 pulls: arm 1 cannot lead, and arm 0 does with a mean of 0.5.
    # The running maxima average 0.5, 0.9, 0.45 and 0.6; arm 4 was never pulled.
    assert bandit.mean_maxima == pytest.approx([0.5, 0.9, 0.45, 0.6, 1.0])
    assert bandit.competitive_set().tolist() == [0, 1, 3, 4]
    assert {bandit.choose() for _ in range(300)} == {0, 1, 3, 4}
    assert bandit.status() == {"competitive": 4}


@pytest.mark.parametrize("posterior", ["variance", "std"])
def test_ets_is_ts_for_exactly_its_warm_up(posterior):
    problem = GaussianArms(Arms(10, 1))
    ets = simulate(EmpiricalMaxTS(40, posterior), problem, 41, seed=3)
    ts = simulate(ThompsonSampling(posterior), problem, 41, seed=3)
    assert ets["arm"][:40].tolist() == ts["arm"][:40].tolist()
    assert ets["competitive"][39] == 10 > ets["competitive"][40]


@pytest.mark.parametrize(
    ("bandit", "expected"),
    [
        (EmpiricalMaxTS(500), 746),
        (ThompsonSampling("std"), 465),
        *soak.also((ThompsonSampling(), 1308), (EmpiricalMaxTS(500, "std"), 320)),
    ],
)
def test_regret_is_within_a_tenth_of_an_independent_implementation(bandit, expected):
    problem = GaussianArms(Arms(100, 1))
    regrets = [simulate(bandit, problem, 5000, seed)["regret"].iloc[-1] for seed in range(20)]
    assert np.mean(regrets) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("kind", [*LEARNERS, RandomArm, FixedArm])
@given(size=sizes, seed=st.integers(0, 99))
def test_a_bandit_plays_valid_arms_and_forgets_its_last_run(kind, size, seed):
    bandit = kind()
    problem = GaussianArms(Arms(*size))
    first, second = (simulate(bandit, problem, 30, seed) for _ in range(2))
    assert first.equals(second)
    assert first["arm"].between(0, problem.arms.count - 1).all()
    assert (np.diff(first["regret"]) >= 0).all()


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_learner_finds_the_best_pair(kind):
    worth = np.array([0.0, 0.45, 0.05, 0.0, 0.45])
    played = play(started(kind(), 5, 2), lambda members: worth[list(members)].sum(), 1500)
    assert played[-100:].count((1, 4)) > 70


def test_linear_ts_handles_14_of_28_clients():
    worth = np.linspace(0, 0.06, 28)
    played = play(started(LinearTS(), 28, 14), lambda members: worth[list(members)].sum(), 400)
    best = worth[14:].sum()
    random = worth.sum() / 2
    reached = np.mean([worth[list(members)].sum() for members in played[-50:]])
    assert reached > random + 0.6 * (best - random)


def test_linear_ts_learns_a_pair_that_only_works_together():
    played = play(started(LinearTS(pair_scale=0.2), 8, 3), lambda m: 0.6 * ({2, 5} <= set(m)), 200)
    assert all({2, 5} <= set(members) for members in played[-30:])


@pytest.mark.parametrize("kind", [EmpiricalMaxTS, ThompsonSampling, Ucb])
def test_listing_too_many_arms_is_refused(kind):
    with pytest.raises(UserError, match=r"40,116,600 arms.*1,000,000.*linear_ts"):
        started(kind(), 28, 14)


def test_a_short_warm_up_warns(caplog):
    with caplog.at_level(logging.WARNING):
        started(EmpiricalMaxTS(warmup=21), 7, 2)
        assert not caplog.text
        started(EmpiricalMaxTS(warmup=20), 7, 2)
    assert "too short to try each of the 21 arms" in caplog.text


def taught(rewards, **settings):
    bandit = EmpiricalMaxTS(warmup=0, **settings)
    bandit.start(Arms(3, 1), np.random.default_rng(0))
    for arm, reward in rewards:
        bandit.observe(arm, reward)
    return bandit


def test_an_integer_maximum_leaves_the_leader_alone_until_a_reward_is_one():
    rewards = [(0, 0.6), (1, 0.9), (1, 0.1), (2, 0.3), (0, 0.6), (2, 0.3)]
    assert taught(rewards).competitive_set().tolist() == [0, 1]
    assert taught(rewards, maximum="integer").competitive_set().tolist() == [0]
    rewards[1] = (1, 1.0)
    assert taught(rewards, maximum="integer").competitive_set().tolist() == [0, 1]


def test_the_authors_leader_needs_one_round_more_and_outsiders_score_zero():
    rewards = [(0, 0.2), (0, 0.2), (0, 0.2), (1, 0.9), (1, 0.9), (2, 0.3)]
    assert taught(rewards).competitive_set().tolist() == [1]
    assert taught(rewards, competitive="authors").competitive_set().tolist() == [0, 1, 2]
    rewards = [(0, 0.0), (1, 0.0), (2, 0.01), (2, 0.01)]
    played = {
        rule: {bandit.choose() for _ in range(50)}
        for rule in ("paper", "authors")
        for bandit in [taught(rewards, competitive=rule)]
    }
    assert played == {"paper": {2}, "authors": {0, 2}}
