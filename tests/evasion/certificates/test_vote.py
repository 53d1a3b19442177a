import itertools

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from vfl_repro.evasion.certificates.proofs import Proofs, Region
from vfl_repro.evasion.certificates.provers import prover_for
from vfl_repro.models.hardened import Vote
from vfl_repro.support.runtime import seeded

CLIENTS = 5
CLASSES = 3
SAMPLES = 60
QUICK = settings(max_examples=6, phases=[Phase.generate])
ENDLESS = torch.tensor(torch.inf)


def certified(vote, clean, arms, low=-ENDLESS, high=ENDLESS):
    classes = vote(clean).argmax(1).numpy()
    rivals = np.arange(CLASSES) != classes[:, None]
    region = Region(clean, vote.widths, low, high)
    proofs = Proofs(prover_for(vote, clean), region, arms, classes, rivals)
    proofs.try_cheaply(np.arange(len(clean)))
    for arm in range(len(arms)):
        proofs.tighten(arm, np.arange(len(clean)))
    return classes, proofs.proved


def sent_as_logits(seed):
    """Heads that pass their embedding on, so that a client can cast any vote."""
    vote = Vote([CLASSES] * CLIENTS, [], CLASSES).requires_grad_(False)
    for head in vote.heads:
        head[0].weight[:] = torch.eye(CLASSES)
        head[0].bias[:] = 0
    with seeded(seed):
        clean = 3 * torch.randn(SAMPLES, 1, CLASSES) + torch.randn(SAMPLES, CLIENTS, CLASSES)
    return vote, clean.flatten(1)


def survives(vote, clean, classes, arm, messages):
    stays = np.ones(len(clean), bool)
    for chosen in itertools.product(messages, repeat=len(arm)):
        sent = clean.clone().view(SAMPLES, CLIENTS, -1)
        sent[:, list(arm)] = torch.stack(chosen)
        scores = vote(sent.flatten(1))
        assert scores.exp().sum(1) == pytest.approx(torch.ones(SAMPLES), abs=1e-5)
        stays &= scores.argmax(1).numpy() == classes
    return stays


@QUICK
@given(seed=st.integers(0, 10**6), corrupt=st.integers(1, 2), trusted=st.integers(0, 2))
def test_the_certificate_is_what_trying_every_vote_finds(seed, corrupt, trusted):
    vote, clean = sent_as_logits(seed)
    arms = list(itertools.combinations(range(trusted, CLIENTS), corrupt))
    classes, proved = certified(vote, clean, arms)
    votes = [*(100 * torch.eye(CLASSES)), torch.zeros(CLASSES), torch.tensor([9.0, 9, -9])]
    found = np.array([survives(vote, clean, classes, arm, votes) for arm in arms])
    assert 0 < found.mean() < 1
    assert not (proved & ~found).any()
    assert (found & ~proved).mean() < 0.005  # a lead within rounding of a tie


@pytest.mark.parametrize("hidden", [[], [8]])
def test_nan_and_infinity_count_as_one_vote(hidden):
    vote, clean = sent_as_logits(0)
    if hidden:
        with seeded(0):
            vote = Vote([CLASSES] * CLIENTS, hidden, CLASSES).requires_grad_(False)
        vote.heads[0][2].weight.mul_(20)
        for head in vote.heads:
            head.load_state_dict(vote.heads[0].state_dict())
    odd = (torch.nan, torch.inf, -torch.inf, 3e38, 0.0)
    messages = [torch.tensor(values) for values in itertools.product(odd, repeat=CLASSES)]
    classes, proved = certified(vote, clean, [(2,)])
    assert proved.any()
    assert survives(vote, clean, classes, (2,), messages)[proved[0]].all()


@QUICK
@given(seed=st.integers(0, 10**6))
def test_within_a_box_more_is_proved_and_no_corner_breaks_it(seed):
    vote, clean = sent_as_logits(seed)
    classes, proved = certified(vote, clean, [(0, 1), (0, 2)], clean - 2, clean + 2)
    assert proved.sum() > certified(vote, clean, [(0, 1), (0, 2)])[1].sum()
    for corner in itertools.product((-2.0, 2.0), repeat=2 * CLASSES):
        sent = clean.clone()
        sent[:, : 2 * CLASSES] += torch.tensor(corner)
        assert (vote(sent).argmax(1).numpy() == classes)[proved[0]].all()
