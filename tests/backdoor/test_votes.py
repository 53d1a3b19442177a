"""The proofs that survive a cheating training, and the exports of their models."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from vfl_repro import UserError, load_model
from vfl_repro.backdoor.votes import SeparateVote, Unanimity, export
from vfl_repro.data import Table
from vfl_repro.evasion.certificates.provers import is_vote
from vfl_repro.federation.defense import ABSTAIN
from vfl_repro.federation.exchange import Actor
from vfl_repro.federation.modules import TopModel
from vfl_repro.federation.own.architecture import OwnArchitecture
from vfl_repro.federation.subject import CPU, Subject
from vfl_repro.models import OwnModel, SmallModel
from vfl_repro.models.hardened import Unanimous, Vote

CLIENTS = 4
DEFENSES = {
    "separate_vote": SeparateVote(width=8, batch_size=40, learning_rate=0.1),
    "unanimity": Unanimity(width=8, batch_size=40, learning_rate=0.1),
}
CHEATS = {
    "nan": lambda value: value * torch.nan,
    "infinity": lambda value: value + torch.inf,
    "huge": lambda value: value.sign() * 3e38,
    "random": lambda value: value + 5 * torch.randn_like(value),
    "opposite": lambda value: -value,
}


class Moody(nn.Module):
    """Dropout and batch norm. How much it draws depends on its input and its weights."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 6)
        self.rest = nn.Sequential(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.1))

    def forward(self, features):
        hidden = self.first(features)
        if self.training:
            torch.rand(int((hidden > 0).sum()))
        return {"embedding": self.rest(hidden)}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottoms = nn.ModuleList([Moody()] * CLIENTS)  # with shared weights
        self.top = nn.Linear(6 * CLIENTS, 2)


class Cheat(Actor):
    def __init__(self, party, hook, change):
        super().__init__(party)
        setattr(self, hook, lambda message: change(message.value))


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    is_late = generator.random(200) < 0.5
    values = generator.normal(size=(200, 2 * CLIENTS)) + 1.5 * is_late[:, None]
    return pd.DataFrame(values, columns=list("abcdefgh")).assign(
        y=np.where(is_late, "late", "paid")
    )


@pytest.fixture(scope="module")
def data(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("votes") / "table.csv"
    frame.to_csv(path, index=False)
    return Table(path=path, label="y", clients=CLIENTS).load()


@pytest.fixture(scope="module")
def own(data):
    return Subject(OwnArchitecture(Network(), epochs=2), data, CPU)


@pytest.fixture(scope="module")
def twins(own):
    return {name: own.trained([defense]) for name, defense in DEFENSES.items()}


def joined(subject, federation):
    return torch.cat(subject.freeze(federation, subject.data.test).embeddings, dim=1)


def untouched(federation, party):
    """The weights and buffers of the models that the party is not in."""
    top = federation.top.net
    others = [client for client in range(CLIENTS) if client != party]
    if isinstance(top, Vote):
        parts = [part[client] for part in (federation.bottoms, top.heads) for client in others]
    else:
        parts = [
            federation.bottoms[client].net.copies[party - (party > client)] for client in others
        ]
        parts.append(top.heads[party])
    return [tensor.numpy().tobytes() for part in parts for tensor in part.state_dict().values()]


@pytest.mark.parametrize("name", DEFENSES)
@settings(max_examples=4)
@example(party=0, hook="change_features", cheat="nan")
@example(party=1, hook="change_embedding", cheat="nan")
@example(party=0, hook="change_features", cheat="random")
@example(party=3, hook="change_gradient", cheat="huge")
@given(
    party=st.integers(0, CLIENTS - 1),
    hook=st.sampled_from(["change_features", "change_embedding", "change_gradient"]),
    cheat=st.sampled_from(list(CHEATS)),
)
def test_no_attacker_moves_a_bit_of_the_honest_weights(own, twins, name, party, hook, cheat):
    poisoned = own.trained([DEFENSES[name]], actors=[Cheat(party, hook, CHEATS[cheat])])
    assert untouched(poisoned, party) == untouched(twins[name], party)
    neighbour = (party + 1) % CLIENTS
    assert untouched(poisoned, neighbour) != untouched(twins[name], neighbour)


@pytest.mark.parametrize("name", DEFENSES)
def test_a_row_that_the_twin_proves_gets_no_other_class_after_cheating(own, twins, name):
    defense = DEFENSES[name]
    twin = twins[name]
    honest = defense.answers(twin.top, joined(own, twin))
    proved = defense.proved(twin.top, joined(own, twin), 0)
    poisoned = own.trained([defense], actors=[Cheat(0, "change_embedding", CHEATS["random"])])
    embeddings = joined(own, poisoned)
    width = embeddings.shape[1] // CLIENTS
    noise = 1e3 * torch.randn(30, width, generator=torch.Generator().manual_seed(0))
    answers = []
    for sent in [*noise, torch.nan, torch.inf, 3e38]:
        embeddings[:, :width] = sent
        answers.append(defense.answers(poisoned.top, embeddings))
    answers = torch.stack(answers)
    assert proved.float().mean() > 0.6
    assert ((answers == honest) | (answers == ABSTAIN))[:, proved].all()
    assert (answers[:, proved] == ABSTAIN).any() == defense.abstains


def passing_on(top):
    """Each head adds up its inputs, which then are logits of two classes."""
    for head in top.heads:
        head[0].weight.data = torch.eye(2).repeat(1, head[0].in_features // 2)
        head[0].bias.data.zero_()
    return TopModel(top)


def test_the_vote_proves_a_lead_of_more_than_one_vote_and_no_less():
    top = passing_on(Vote([2] * 3, [], 2, in_float64=True))
    # The other two clients lead by 0.98, 1 and 1.02.
    shares = torch.tensor([[0.745], [0.75], [0.755]])
    votes = torch.cat([shares, 1 - shares], dim=1).log().repeat(1, 3)
    assert SeparateVote().proved(top, votes, 0).tolist() == [False, False, True]


def test_sharp_votes_do_not_tie():
    top = passing_on(Vote([2] * 2, [], 2, in_float64=True))
    assert top(torch.tensor([[20.0, 0, 0, 25]])).argmax(1) == 1


def test_a_disagreement_a_tie_and_nan_are_all_abstentions():
    top = passing_on(Unanimous([2] * 2, [], 2))
    sent = torch.tensor([[0, 1, 0, 2], [0, 1, 2, 0], [0, 1, 1, 1], [0, 1, torch.nan, 0]])
    assert Unanimity().answers(top, sent).tolist() == [1, ABSTAIN, ABSTAIN, ABSTAIN]
    assert top(sent).argmax(1).tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("name", DEFENSES)
def test_an_export_answers_as_the_trained_model_does(name, is_own, own, twins, frame, tmp_path):
    defense = DEFENSES[name]
    subject = own if is_own else own.with_model(SmallModel(width=4, epochs=2))
    federation = twins[name] if is_own else subject.trained([defense])
    path = tmp_path / "model.safetensors"
    export(subject, defense, federation, path)
    network = Network()
    network.bottoms = nn.ModuleList(Moody() for _ in range(CLIENTS))
    model = load_model(path, network if is_own else None)
    features = list(map(torch.from_numpy, subject.data.test.features))
    assert torch.equal(model(features), federation(features))
    assert is_vote(model.top) == (name == "separate_vote")
    assert set(model.predict(frame)) == {"late", "paid", *[None] * defense.abstains}
    if defense.abstains:
        with pytest.raises(UserError, match="may abstain"):
            OwnModel(network=None, weights=path)


def test_bottoms_that_shared_weights_each_get_their_own_back(own, twins, tmp_path):
    path = tmp_path / "model.safetensors"
    export(own, DEFENSES["separate_vote"], twins["separate_vote"], path)
    model = load_model(path, Network())
    features = list(map(torch.from_numpy, own.data.test.features))
    assert torch.equal(model(features), twins["separate_vote"](features))


def test_too_few_clients_are_refused(frame, tmp_path):
    frame.to_csv(tmp_path / "table.csv", index=False)
    data = Table(path=tmp_path / "table.csv", label="y", clients=2).load()
    with pytest.raises(UserError, match="3 clients or more"):
        Subject(SmallModel(), data, CPU).trained([SeparateVote()])
