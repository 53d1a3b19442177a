import copy

import pytest
import torch
from torch import nn

from vfl_repro import Threat, UserError, audit
from vfl_repro.data import Digits
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import SERVER, Actor, Batch, Exchange, Listener, rows_that_differ
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.training import Training, fit
from vfl_repro.leakage.layouts import Horizontal, Vertical
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.server import Setting
from vfl_repro.models import SmallModel
from vfl_repro.models.cafe import Cafe
from vfl_repro.support.checkpoint import Checkpoint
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

        def protect_embedding(self, embedding, client, generator):
            return embedding + 100

        def protect_gradient(self, gradient, labels, client, generator):
            return torch.zeros_like(gradient)

    (federation, features), client = own_network(), Recorder(0)
    sent, loss = Exchange([Mute()], [client]).play(federation, batch_of(features))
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
    sent = [Exchange([], some).play(federation, batch_of(features)) for some in ([], [Vandal()])]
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


def test_listeners_know_rows_only_by_the_private_numbering():
    (federation, features), client = own_network(), Recorder(0)
    numbering = torch.tensor([4, 2, 5, 0, 1, 3])
    Exchange([], [client], numbering=numbering).play(federation, batch_of(features))
    assert client.gradients[0].samples.equal(numbering)


def test_a_bottom_without_parameters_is_sent_its_gradient():
    top, client = TopModel(nn.Linear(3, 3)), Recorder(0)
    batch = batch_of([torch.randn(6, 3)])
    Exchange(listeners=[client]).play(Federation([BottomModel(nn.Identity())], top), batch)
    assert not batch.features[0].requires_grad
    errors = top(batch.features[0]).softmax(1) - nn.functional.one_hot(batch.labels)
    torch.testing.assert_close(client.gradients[0].value, errors @ top.net.weight / 6)


def test_a_clients_own_loss_moves_its_bottom_and_stays_out_of_the_message():
    class Shrink(TrainingDefense):
        def client_loss(self, features, embedding, client):
            return embedding.square().sum() if client == 0 else None

    (federation, features), heard = own_network(), [Recorder(0), Recorder(0)]
    plain, shrunk = (
        Exchange([defense], [client]).play(federation, batch_of(features))[0].value
        for defense, client in zip([TrainingDefense(), Shrink()], heard, strict=True)
    )
    assert heard[0].gradients[0].value.equal(heard[1].gradients[0].value)
    moved = {name[:9] for name in plain if not plain[name].equal(shrunk[name])}
    assert moved == {"bottoms.0"}


def test_without_gradients_only_the_top_learns_from_the_labels():
    class Silent(TrainingDefense):
        sends_gradients = False

    (federation, features), client = own_network(), Recorder(0)
    sent, _ = Exchange([Silent()], [client]).play(federation, batch_of(features))
    assert (len(client.embeddings), client.gradients) == (1, [])
    assert {name[:3] for name, value in sent.value.items() if value.any()} == {"top"}


class Rotated(TrainingDefense):
    """Owns a layer, replaces the loss and the labels, and adds noise."""

    keeps_last_epoch = True

    def adapt(self, federation, plan):
        joined = sum(plan.widths)
        top = nn.Sequential(nn.Linear(joined, joined), federation.top)
        return Federation(list(federation.bottoms), TopModel(top))

    def protect_labels(self, labels, generator):
        return (labels + 1) % 10

    def protect_embedding(self, embedding, client, generator):
        return embedding + 0.1 * torch.randn(embedding.shape, generator=generator)

    def loss(self, top, received, generator):
        logits = top(torch.cat(received.embeddings, 1))
        return nn.functional.cross_entropy(logits, (received.labels + 2) % 10)


def test_a_defence_owns_layers_labels_and_loss_and_its_training_is_cached(monkeypatch):
    data, cpu = Digits(clients=2).load(), torch.device("cpu")
    model, features = SmallModel(epochs=5), [torch.tensor(one) for one in data.test.features]
    exchange = Exchange([Rotated()])
    trained = model.federation(data, cpu, exchange)
    assert (trained(features).argmax(1).numpy() == (data.test.labels + 3) % 10).mean() > 0.7

    replies = []
    for occasion in "aab":
        with exchange.predicting(trained, occasion):
            replies.append(trained(features))
    assert replies[0].equal(replies[1])
    assert not replies[0].equal(replies[2])

    other_noise = model.federation(data, cpu, Exchange([Rotated()], seed=1))
    assert not other_noise(features).equal(trained(features))
    monkeypatch.setattr("vfl_repro.federation.trained.fit", None)
    assert model.federation(data, cpu, Exchange([Rotated()]))(features).equal(trained(features))


def test_a_training_with_listeners_resumes_with_what_they_heard(tmp_path):
    class Total(Listener):
        party, stop, total, rounds = 0, None, torch.zeros(()), 0

        def on_gradient(self, message):
            if message.round == self.stop:
                raise InterruptedError
            self.total, self.rounds = self.total + message.value.norm(), self.rounds + 1

        def state(self):
            return {"total": self.total}

        def restore(self, state):
            self.total = state["total"]

    def train(listener, checkpoint):
        exchange = Exchange([Rotated()], [listener])
        return SmallModel(epochs=2).federation(data, torch.device("cpu"), exchange, checkpoint)

    data, (whole, stopped, resumed) = Digits(clients=2).load(), (Total(), Total(), Total())
    expected = train(whole, None)
    stopped.stop, checkpoint = whole.rounds - 1, Checkpoint(tmp_path / "state", 0)
    with pytest.raises(InterruptedError):
        train(stopped, checkpoint)
    actual = train(resumed, checkpoint)
    assert (resumed.rounds, resumed.total) == (whole.rounds // 2, whole.total)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class Scaled(TrainingDefense):
    def __init__(self, factor, shift):
        self.factor, self.shift = factor, shift

    def protect_embedding(self, embedding, client, generator):
        return self.factor * embedding + self.shift


def test_defences_act_in_the_order_of_their_list():
    (federation, features), server = own_network(), Recorder(SERVER)
    Exchange([Scaled(2, 0), Scaled(1, 3)], [server]).play(federation, batch_of(features))
    honest = federation.embed(features)[0]
    assert torch.allclose(server.embeddings[0].value, 2 * honest + 3)


def test_two_defences_cannot_both_replace_the_loss():
    class OwnLoss(TrainingDefense):
        def loss(self, top, received, generator):
            return super().loss(top, received, generator)

    with pytest.raises(UserError, match="each have a `loss`"):
        Exchange([OwnLoss(), OwnLoss()])


class Saboteur(Actor):
    def change_features(self, message):
        return message.value.zero_()

    def change_embedding(self, message):
        return message.value + 5

    def change_gradient(self, message):
        return 0 * message.value


def test_an_actor_changes_its_own_batch_and_messages_alone():
    (federation, features), server = own_network(), Recorder(SERVER)
    honest, blank = federation.embed(features), federation.bottoms[1](torch.zeros(6, 3))
    exchange = Exchange(listeners=[server], actors=[Saboteur(1)])
    gradients = exchange.play(federation, batch_of(features))[0].value
    assert features[1].all()
    assert server.embeddings[0].value.equal(honest[0])
    assert torch.allclose(server.embeddings[1].value, blank + 5)
    assert gradients["bottoms.0.net.0.bias"].all()
    assert not gradients["bottoms.1.net.0.bias"].any()


def test_an_actor_of_no_client_is_refused():
    federation, features = own_network()
    with pytest.raises(UserError, match="numbered from 0 to 1"):
        Exchange(actors=[Saboteur(2)]).play(federation, batch_of(features))


@pytest.mark.parametrize("method", ["change_features", "change_embedding", "change_gradient"])
def test_an_actor_that_alters_more_rows_than_its_budget_stops_the_training(method):
    def alter_one_row(self, message):
        self.budget = None  # which the exchange has read already
        return message.value + torch.eye(6)[:, [message.round % 3]]

    federation, features = own_network()
    exchange = Exchange(actors=[type("Greedy", (Actor,), {method: alter_one_row})(1, budget=2)])
    for number in (0, 1, 3, 4):  # the same two rows, again and again
        exchange.play(federation, batch_of(features)._replace(round=number))
    with pytest.raises(UserError, match="altered 3 training rows, and its budget is 2"):
        exchange.play(federation, batch_of(features)._replace(round=2))


def test_an_actor_s_draws_leave_the_global_generator_as_it_was():
    class Noisy(Actor):
        def change_embedding(self, message):
            return torch.randn_like(message.value)

    federation, features = own_network()
    before = torch.get_rng_state()
    Exchange(actors=[Noisy(0)]).play(federation, batch_of(features))
    assert torch.get_rng_state().equal(before)


def test_a_missing_value_that_stays_missing_is_no_alteration():
    honest = torch.tensor([[torch.nan, 1], [torch.nan, 1], [0, 1]])
    changed = torch.tensor([[torch.nan, 1], [0, 1], [torch.nan, 1]])
    assert rows_that_differ(honest, changed).tolist() == [False, True, True]
