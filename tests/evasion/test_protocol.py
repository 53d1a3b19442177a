"""Each row in which the E-TS authors' code differs, and the table's use of a device."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.evasion.toy import attack_all, attacker, same, toy_threat, toy_victim
from vfl_repro import Threat, UserError
from vfl_repro.analysis.grouping import flatten
from vfl_repro.evasion import Attack, Nes, SignHunter, Square, WhiteBox
from vfl_repro.evasion.attacks.nes import _own_signs
from vfl_repro.studies.configs import compose

AUTHORS = {"range": "pool", "bound_on": "offsets", "clamp": True, "success": "steps"}
ARM = 0
COLUMNS = slice(0, 8)


class Scripted(Attack):
    def __init__(self, script):
        self.script = script

    def run(self, oracle, generator):
        self.script(oracle, oracle.active(), torch.ones_like(oracle.embeddings))
        return torch.zeros_like(oracle.embeddings)


def sent(attack, samples=(0,), batch=None, **threat):
    """The clean embeddings, and the calls that the top received."""
    victim = toy_victim(recorded=True)
    runner = attacker(victim, attack, None, toy_threat(**threat))
    victim.top.model.calls.clear()
    runner.outcomes(ARM, np.array(samples), batch)
    return victim.embeddings, victim.top.model.calls


def push(oracle, samples, ones):
    oracle.query(samples, ones.unsqueeze(1))


@pytest.mark.parametrize(
    ("over", "rows"), [("sample", [0]), ("batch", [0, 1]), ("pool", range(24))]
)
def test_the_bound_follows_the_chosen_range(over, rows):
    clean, (call,) = sent(Scripted(push), batch=np.array([0, 1]), range=over)
    values = clean[list(rows), COLUMNS]
    expected = torch.full((8,), 0.1 * (values.max() - values.min()))
    torch.testing.assert_close((call - clean[0])[0, COLUMNS], expected)


def test_a_shared_range_is_widened_to_zero():
    assert Threat(beta=1, range="batch").allowance(torch.tensor([[2.0, 3.0]])).epsilon == 3


def test_the_clamp_reaches_honest_clients():
    clean, (call,) = sent(Scripted(push), samples=range(24), beta=5, clamp=True)
    low = clean[:, COLUMNS].amin(1, keepdim=True)
    high = clean[:, COLUMNS].amax(1, keepdim=True)
    torch.testing.assert_close(call[:, COLUMNS], high.expand(-1, 8))
    assert call[:, 8:].equal(clean[:, 8:].clamp(low, high))
    assert not call[:, 8:].equal(clean[:, 8:])


def test_absolute_units_are_the_embeddings_own():
    attack = Nes(population=60, sigma=0.01, step=0.02, units="absolute")
    clean, (_, probes, stepped, *_) = sent(attack, (1,), beta=0.2, queries=200)
    assert (probes - clean[1])[:, COLUMNS].std() == pytest.approx(0.01, rel=0.15)
    torch.testing.assert_close((stepped - clean[1])[0, COLUMNS].abs(), torch.full((8,), 0.02))


def test_own_noise_differs_between_samples_and_not_between_batches():
    signs = _own_signs(torch.arange(200), 400)
    assert (signs @ signs.T / 400).fill_diagonal_(0).abs().max() < 0.25
    clean, (_, probes, *_) = sent(Nes(noise="own", sigma=1e-2), samples=(0, 1))
    first, second = (probes.view(2, 20, -1) - clean[:2, None])[..., COLUMNS].sign()
    assert not first.equal(second)
    assert sent(Nes(noise="own", sigma=1e-2), samples=(1,))[1][1].equal(probes[20:])


def test_a_loose_probe_is_answered_but_is_never_a_success():
    def successes(size, **threat):
        script = Scripted(lambda oracle, samples, ones: push(oracle, samples, size * ones))
        return attack_all(
            attacker(toy_victim(), script, None, toy_threat(beta=2, **threat))
        ).success

    assert successes(1, bound_on="offsets").any()
    assert not successes(1.01, bound_on="offsets").any()
    for size, threat in ((1.01, {}), (2.01, {"bound_on": "offsets"})):
        with pytest.raises(UserError, match="beyond the bound"):
            successes(size, **threat)


def test_only_steps_count_and_one_check_is_free():
    def outcomes(checks, success="steps"):
        def script(oracle, samples, ones):
            oracle.query(samples, ones.unsqueeze(1).expand(-1, 2, -1))
            for _ in range(checks):
                oracle.check(samples, ones)

        threat = toy_threat(beta=2, success=success)
        return attack_all(attacker(toy_victim(), Scripted(script), None, threat))

    assert outcomes(0, "any_row").success.any()
    assert not outcomes(0).success.any()
    assert same(outcomes(1), outcomes(0, "any_row"))
    for refused in ((2, "steps"), (1, "any_row")):
        with pytest.raises(UserError, match="free"):
            outcomes(*refused)


def test_the_last_step_is_left_out():
    threat = toy_threat(beta=1e-6, queries=2000, success="steps")
    assert set(attack_all(attacker(toy_victim(), Nes(), None, threat)).queries) == {99 * 20}


def test_one_target_is_drawn_from_the_first_nine():
    threat = Threat("targeted", one_target=True)
    labels = np.arange(10)
    drawn = {tuple(set(threat.goals(labels, 10, seed))) for seed in range(100)}
    assert drawn == {(number,) for number in range(9)}


def test_the_protocol_is_a_preset_of_settings_that_can_each_be_overridden():
    strict, authors = (flatten(compose([f"protocol={p}"])[0]) for p in ("strict", "authors"))
    rows = [f"{key}={value}" for key, value in authors.items() if value != strict[key]]
    rows.remove("protocol=authors")
    assert len(rows) == 14
    assert flatten(compose(rows)[0]) == authors | {"protocol": "strict"}


def test_a_record_names_the_protocol_and_counts_as_the_authors_do(run):
    job = ["protocol=authors", "model.epochs=1", "rounds=4", "threat.queries=100", "plots=false"]
    record = run(*job)
    rounds = record.rounds
    assert (record.config["protocol"], record.choices["protocol"]) == ("authors", "authors")
    assert record.metrics["asr"] == rounds["successes"].sum() / rounds["samples"].sum() > 0
    assert rounds["attacked"].sum() < rounds["samples"].sum()
    assert "whole batch; probes may leave the bound" in " ".join(record.notes)
    assert "pool's range stands in" in " ".join(run(*job, "pool=16").notes)


def budget(attack):
    """Enough for some twenty steps."""
    return 20 * attack().min_queries


PATIENT = pytest.mark.parametrize(
    ("attack", "threat"),
    [(kind, {}) for kind in (Nes, Square, SignHunter, WhiteBox)]
    + [(lambda: Nes(units="absolute", noise="own"), AUTHORS), (lambda: Nes(100), {"repeats": 2})],
    ids=["nes", "square", "sign_hunter", "white_box", "authors", "large population"],
)


@PATIENT
def test_dropping_fallen_samples_late_changes_no_outcome(attack, threat):
    threat = toy_threat(beta=0.04 if "range" in threat else 0.15, queries=budget(attack), **threat)
    eager, patient = (attacker(toy_victim(), attack(), None, threat) for _ in range(2))
    patient.patience = 8
    found = attack_all(eager)
    assert 0 < found.success.mean() < 1
    assert same(found, attack_all(patient))


class Waits(TorchDispatchMode):
    """Counts the operations for which the host would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        masked = name.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (args[1] if isinstance(args[1], list | tuple) else ())
        )
        self.count += masked or name in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        return operation(*args, **(kwargs or {}))


@PATIENT
def test_more_steps_wait_for_the_device_no_more_often(attack, threat):
    def waits(queries):
        small = toy_threat(**{"beta": 1e-6, "queries": queries, **threat, "clamp": False})
        runner = attacker(toy_victim(), attack(), None, small, chunk=256)
        runner.patience = 10**6
        with Waits() as counter:
            attack_all(runner)
        return counter.count

    # Listing near the end of the budget is exact, and that takes a few waits.
    assert waits(3 * budget(attack)) <= waits(budget(attack)) + 12 < 60


def test_a_patient_oracle_still_stops_a_cheat():
    runner = attacker(
        toy_victim(), Scripted(lambda oracle, samples, x: push(oracle, samples, 2 * x))
    )
    runner.patience = 8
    with pytest.raises(UserError, match="beyond the bound"):
        attack_all(runner)
