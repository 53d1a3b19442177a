import copy

import pytest
import torch
from torch import nn

from vfl_repro import Threat, audit
from vfl_repro.data import Digits
from vfl_repro.federation.exchange import SERVER, Batch, Exchange, Listener, TrainingDefense
from vfl_repro.federation.layouts import Horizontal, Vertical
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.training import Training, fit
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.server import Setting
from vfl_repro.models import SmallModel
from vfl_repro.models.cafe import Cafe
from vfl_repro.support.runtime import seeded


class Recorder(Listener):
    def __init__(self, party):
        self.party, self.embeddings, self.gradients, self.parameters = party, [], [], []

    def on_embedding(self, message):
        self.embeddings.append(message)

    def on_gradient(self, message):
        self.gradients.append(message)

    def on_parameter_gradients(self, message):
        self.parameters.append(message)


def own_network():
    with seeded(0):
        bottoms = [BottomModel(nn.Sequential(nn.Linear(3, 2), nn.Tanh())) for _ in range(2)]
        federation = Federation(bottoms, TopModel(nn.Linear(4, 3)))
        return federation, [torch.randn(6, 3), torch.randn(6, 3)]


def cafe_network(layout):
    setting = Setting(layout, 6, 6, (1, 8, 8), 3)
    images = torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return build_federation(Cafe((2,), (4,), (4,)), setting), layout.split(images)


def batch_of(features, number=0):
    return Batch(number, torch.arange(6), features, torch.arange(6) % 3)


@pytest.mark.parametrize(
    "make",
    [own_network, lambda: cafe_network(Vertical(2)), lambda: cafe_network(Horizontal(2))],
    ids=["own", "vertical", "horizontal"],
)
def test_training_through_the_exchange_is_plain_backpropagation(make):
    federation, features = make()
    plain, batches = copy.deepcopy(federation), [batch_of(features, n) for n in range(5)]
    exchange = Exchange(listeners=[Recorder(SERVER)])
    training = Training(federation, exchange, federation.configure_optimizers())
    fit(lambda number: training.step(batches[number]), range(5))
    optimizer = plain.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(features), batch.labels).backward()
        optimizer.step()
    torch.testing.assert_close(federation.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_each_party_hears_only_its_own_messages():
    federation, features = own_network()
    client, server, batch = Recorder(1), Recorder(SERVER), batch_of(features)
    Exchange(listeners=[client, server]).play(federation, batch)
    embeddings = federation.embed(features)
    loss = nn.functional.cross_entropy(federation.top(torch.cat(embeddings, 1)), batch.labels)
    (up,), (down,) = client.embeddings, client.gradients
    assert (up.client, down.client, client.parameters) == (1, 1, [])
    assert up.value.equal(embeddings[1])
    assert down.value.equal(torch.autograd.grad(loss, embeddings[1])[0])
    assert up.value.grad_fn is down.value.grad_fn is None
    assert [message.client for message in server.embeddings] == [0, 1]
    assert server.parameters[0].value.keys() == dict(federation.named_parameters()).keys()


def test_parties_learn_from_and_listeners_hear_the_defended_messages():
    class Mute(TrainingDefense):
        hides_indices = True

        def protect_embedding(self, embedding, generator):
            return embedding + 100

        def protect_gradient(self, gradient, labels, generator):
            return torch.zeros_like(gradient)

    (federation, features), client = own_network(), Recorder(0)
    sent, loss = Exchange(Mute(), [client]).play(federation, batch_of(features))
    assert client.embeddings[0].value.min() > 99
    assert loss > 2 * federation.training_step((features, batch_of(features).labels))
    assert client.gradients[0].samples is None
    assert not client.gradients[0].value.any()
    moved = {name.partition(".")[0] for name, value in sent.value.items() if value.any()}
    assert moved == {"top"}


def test_a_listener_cannot_change_what_it_hears():
    class Vandal(Listener):
        def on_embedding(self, message):
            message.value.zero_()

        on_gradient = on_embedding

        def on_parameter_gradients(self, message):
            for value in message.value.values():
                value.zero_()

    federation, features = own_network()
    sent = [Exchange(None, some).play(federation, batch_of(features)) for some in ([], [Vandal()])]
    torch.testing.assert_close(sent[0][0].value, sent[1][0].value, rtol=0, atol=0)


def test_one_federation_trained_once_meets_a_listener_and_an_evasion_attack():
    data, client = Digits(clients=4).load(), Recorder(0)
    model = SmallModel(epochs=4)
    federation = model.federation(data, torch.device("cpu"), Exchange(listeners=[client]))

    # A gradient's nearest neighbour by direction, among the first epoch's last ones, has its label.
    late = client.gradients[len(client.gradients) // 4 - 2 :][:2]
    directions = nn.functional.normalize(torch.cat([message.value for message in late]))
    labels = data.train.labels[torch.cat([message.samples for message in late])]
    nearest = (directions @ directions.T).fill_diagonal_(-1).argmax(1)
    assert (labels[nearest] == labels).mean() > 0.9

    parts = list(federation.bottoms), federation.top, data.test.features, data.test.labels
    metrics = audit(*parts, threat=Threat(beta=0.5, queries=100), rounds=4, store=False).metrics
    assert metrics["clean_accuracy"] > 0.7
    assert metrics["asr"] > 0.3
