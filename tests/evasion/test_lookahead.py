"""Attacking coming rounds early changes no outcome."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.evasion.toy import attacker, same, toy_threat, toy_victim
from vfl_repro.evasion import Nes, Server
from vfl_repro.evasion.rounds.lookahead import Lookahead

THREAT = toy_threat(beta=0.05, range="batch", bound_on="offsets", clamp=True, success="steps")
BATCH = 4


class Counting(Nes):
    independent = True
    runs = 0

    def run(self, oracle, generator):
        self.runs += 1
        return super().run(oracle, generator)


class Learning(Nes):
    independent = True
    has_memory = True


class Noisy(Server):
    randomised = True


def runner(attack=None, server=None, threat=THREAT, store=True):
    victim = toy_victim()
    victim.labels[::3] = (victim.labels[::3] + 1) % victim.classes  # these need no attack
    attack = attack or Nes(noise="own", units="absolute")
    return attacker(victim, attack, server, threat, store=store, batch_size=BATCH)


def batches(count, seed=0):
    return list(np.random.default_rng(seed).integers(24, size=(count, BATCH)))


@given(arms=st.lists(st.integers(0, 2), min_size=1, max_size=8), seed=st.integers(0, 99))
def test_each_round_ends_as_if_it_were_attacked_alone(arms, seed):
    rounds = batches(len(arms), seed)
    lookahead = Lookahead(runner(), iter(rounds))
    alone = runner(store=False)
    for arm, batch in zip(arms, rounds, strict=True):
        expected = alone.outcomes(arm, batch[alone.attackable[batch]], batch)
        assert same(lookahead.next_round(arm), expected)


def test_a_sample_in_two_rounds_has_the_range_of_each():
    rounds = [np.array([sample, 1, 1, 1]) for sample in range(24)]
    found = runner().outcomes_of_rounds(0, rounds)
    assert len({outcomes.queries[-1] for outcomes in found}) > 1


def test_rounds_without_an_attackable_sample_have_no_outcomes():
    found = runner().outcomes_of_rounds(0, [np.array([0, 3, 6, 9])] * 2)
    assert [len(outcomes.success) for outcomes in found] == [0, 0]


def test_an_arm_that_is_played_on_takes_ever_more_rounds_at_once():
    attack = Counting()
    lookahead = Lookahead(runner(attack), iter(batches(15)))
    for _ in range(15):
        lookahead.next_round(0)
    assert attack.runs == 4  # of 1, 2, 4 and 8 rounds


@pytest.mark.parametrize(
    "change",
    [{"attack": Learning()}, {"server": Noisy()}, {"threat": toy_threat()}, {"store": False}],
    ids=["memory", "randomised", "own range", "no store"],
)
def test_nothing_is_attacked_early_where_that_could_matter(change):
    assert runner().rounds_at_once > 1
    assert runner(**change).rounds_at_once == 1
