import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.evasion.toy import attack_all, attacker, same, toy_threat, toy_victim
from vfl_repro.evasion import Corner, LabelOnly, Nes, RepeatGuard, ReplyNoise, Square
from vfl_repro.evasion.oracle import Outcomes
from vfl_repro.evasion.rounds.attacker import OutcomeStore
from vfl_repro.evasion.top import Top

pytestmark = pytest.mark.usefixtures("empty_home")


def stored(victim=None, attack=None, server=None, threat=None, **settings):
    victim = victim or toy_victim()
    attack = attack or Nes()
    return attacker(victim, attack, server, threat, store=True, **settings)


def test_the_store_gives_the_same_outcomes_cold_warm_or_off(monkeypatch):
    off = attack_all(attacker(toy_victim(), Nes()))
    stored().outcomes(1, np.array([3, 20]))
    assert same(off, attack_all(stored()))
    monkeypatch.setattr(Nes, "run", lambda *_: pytest.fail("a warm store attacks nothing"))
    assert same(off, attack_all(stored(seed=9, rounds=3, batch_size=2, chunk=5)))


def other_weights():
    victim = toy_victim()
    victim.top.model[2].bias[0] += 1e-3
    return victim


CHANGES = {
    "weights": lambda: stored(other_weights()),
    "embeddings": lambda: stored(replace(toy_victim(), embeddings=toy_victim().embeddings + 1e-3)),
    "labels": lambda: stored(replace(toy_victim(), labels=np.roll(toy_victim().labels, 1))),
    "widths": lambda: stored(replace(toy_victim(), widths=(4, 4, 8, 4))),
    "attack": lambda: stored(attack=Square()),
    "attack setting": lambda: stored(attack=Nes(sigma=0.2)),
    "defence": lambda: stored(server=LabelOnly()),
    "guard": lambda: stored(server=RepeatGuard()),
    "guard setting": lambda: stored(server=RepeatGuard(radius=0.2)),
    "goal": lambda: stored(threat=toy_threat(goal="targeted")),
    "target": lambda: stored(threat=toy_threat(goal="targeted", target=1)),
    "beta": lambda: stored(threat=toy_threat(beta=0.2)),
    "budget": lambda: stored(threat=toy_threat(queries=101)),
    "corrupt": lambda: stored(threat=toy_threat(corrupt=3)),
    "repeats": lambda: stored(threat=toy_threat(repeats=2)),
    "attack seed": lambda: stored(attack_seed=1),
    "pool": lambda: stored(pool=10),
    "pool seed": lambda: stored(pool=10, pool_seed=1),
}


def test_changing_any_input_of_an_outcome_misses_the_store():
    folders = [stored().store.folder, *(make().store.folder for make in CHANGES.values())]
    assert len(set(folders)) == len(folders)


def test_what_cannot_be_shared_has_no_store():
    assert stored(attack=Corner()).store is None
    assert stored(server=ReplyNoise()).store is None
    function = Top(lambda rows: np.full((len(rows), 4), 0.25), "probabilities")
    assert stored(replace(toy_victim(), top=function)).store is None


def fake(attacked):
    def attack(samples):
        attacked.extend(samples.tolist())
        return Outcomes(samples % 2 == 0, samples + 1)

    return attack


def test_two_jobs_fill_one_store_without_repeating_work():
    attacked = []
    results = []

    def job(seed):
        store = OutcomeStore("key", 64)
        for batch in np.random.default_rng(seed).permutation(64).reshape(16, 4):
            results.append((store.get(0, batch, fake(attacked)).queries == batch + 1).all())

    jobs = [threading.Thread(target=job, args=(seed,)) for seed in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in jobs:
            step(thread)
    assert results == [True] * 32
    assert sorted(attacked) == list(range(64))


def test_a_small_miss_is_filled_up_with_samples_to_come():
    store = OutcomeStore("key", 8)
    attacked = []
    ahead = np.arange(1, 8)
    for sample in (5, 1, 7):
        found = store.get(0, np.array([sample]), fake(attacked), ahead, batch=3)
        assert found.queries.tolist() == [sample + 1]
    assert attacked == [1, 2, 5, 3, 4, 7]


def test_a_kill_loses_only_the_work_in_flight_and_damage_is_repaired():
    store = OutcomeStore("key", 8)
    attacked = []

    def killed(_):
        raise KeyboardInterrupt

    store.get(0, np.arange(4), fake([]))
    with pytest.raises(KeyboardInterrupt):
        store.get(0, np.arange(6), killed)
    store.get(0, np.arange(6), fake(attacked))
    assert attacked == [4, 5]

    path = store.folder / "0.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    assert store.get(0, np.arange(3), fake(attacked)).queries.tolist() == [1, 2, 3]
    assert attacked == [4, 5, 0, 1, 2]


class NoisePerSample(Square):
    def run(self, oracle, generator):
        points = torch.randn(oracle.embeddings.shape, generator=generator).sign()
        oracle.query(oracle.active(), points.unsqueeze(1))
        return points


@settings(max_examples=8)
@given(st.lists(st.integers(0, 23), min_size=1, max_size=12))
def test_an_outcome_does_not_depend_on_what_the_store_holds(earlier):
    def outcomes(samples, store):
        runner = attacker(toy_victim(), NoisePerSample(), None, toy_threat(beta=0.5), store=store)
        return runner.outcomes(1, np.array(samples))

    outcomes(earlier, store=True)
    alone = outcomes(range(4, 20), store=False)
    assert 0 < alone.success.sum() < 16
    assert same(alone, outcomes(range(4, 20), store=True))


def test_an_attack_cannot_read_the_seed_of_the_server_s_noise():
    seen = []

    class Prying(Square):
        def run(self, oracle, generator):
            seen.append((generator.initial_seed(), torch.rand((), generator=generator).item()))
            return super().run(oracle, generator)

    for seed in (3, 4):
        attack_all(attacker(toy_victim(), Prying(), ReplyNoise(), attack_seed=seed))
    assert seen[0][0] == seen[1][0]
    assert seen[0][1] == torch.rand((), generator=torch.Generator().manual_seed(3)).item()
