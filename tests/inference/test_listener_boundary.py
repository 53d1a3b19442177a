"""An attack holds only what its party sees. Those that try for more get nothing."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.leakage.test_boundary import reachable
from vfl_repro.data.types import Split, VerticalData
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.inference import (
    Bottleneck,
    EmbeddingNoise,
    FeatureAttack,
    Guess,
    InferenceDefense,
    LabelAttack,
    LabelDP,
    NoGradients,
)
from vfl_repro.inference.features.view import SIDE_KNOWLEDGE
from vfl_repro.inference.labels.leak import view_of
from vfl_repro.inference.trial import TapedTraining
from vfl_repro.models import SmallModel
from vfl_repro.support.randomness import numpy_stream, stream_seed, torch_stream

PRIVATE = (TapedTraining, Exchange, TrainingDefense, Federation, TopModel, VerticalData, Split)
PRIVATE += (torch.Generator, np.random.Generator)
ONE_EPOCH = SmallModel(width=8, epochs=1)


def arrays_behind(*roots):
    found, items = [], reachable(*roots)
    assert [item for item in items if isinstance(item, PRIVATE)] == []
    for item in items:
        # A slice keeps all of its array's memory within reach.
        while isinstance(item, np.ndarray) and item.base is not None:
            item = item.base
        if isinstance(item, torch.Tensor):
            assert item.grad_fn is None
            item = torch.empty(0, dtype=item.dtype).set_(item.untyped_storage()).numpy()
        if isinstance(item, np.ndarray):
            found.append(item.ravel())
    return found


def holds(arrays, values):
    return any(np.isin(values, array).mean() > 0.5 for array in arrays)


def test_a_label_attack_reaches_no_label_and_no_other_party(measure, make_data):
    class Spy(LabelAttack):
        def guess(self, view, known):
            Spy.handed = view, known
            with pytest.raises(ValueError, match="read-only"):
                view.gradients[0] = 0
            return Guess(np.zeros((view.rounds.shape[1], 2)))

    data = make_data()
    measure("labels", LabelDP(), {"spy": Spy()}, data, ONE_EPOCH)
    arrays = arrays_behind(Spy.handed)
    assert holds(arrays, data.train.features[0])
    assert not holds(arrays, data.train.features[1])
    assert not any(len(array) > 100 and np.isin(array, (0, 1)).all() for array in arrays)
    assert Spy.handed[1] is None


def test_a_clients_tape_has_no_other_clients_message(make_data):
    class Marked(InferenceDefense):
        def protect_gradient(self, gradient, labels, client, generator):
            return torch.full_like(gradient, client + 1)

    trial = TapedTraining(ONE_EPOCH, make_data(), Marked(), 1, True, 0, torch.device("cpu"))
    assert (view_of(trial)[0].gradients == 2).all()


def test_a_rows_number_says_nothing_of_its_label(measure, make_data):
    data = make_data()

    class ByPosition(LabelAttack):
        """Knows the pattern in which a split spaces its classes."""

        reads_gradients = False

        def guess(self, view, known):
            return Guess(np.eye(2)[np.concatenate([data.train.labels, data.test.labels])])

    record = measure("labels", NoGradients(), {"cheat": ByPosition()}, data, ONE_EPOCH)
    assert record.tables["attacks"][["auc", "unseen_auc"]].max(axis=None) < 0.56


def test_no_seed_in_an_attackers_hands_replays_the_defenders_draws(make_data):
    class OnlyNoise(InferenceDefense):
        def protect_gradient(self, gradient, labels, client, generator):
            return torch.randn(1, generator=generator).expand_as(gradient) if client else gradient

    trial = TapedTraining(ONE_EPOCH, make_data(), OnlyNoise(), 1, True, 0, torch.device("cpu"))
    view = view_of(trial)[0]

    def replays(seed):
        noise = torch.randn(1, generator=torch_stream(stream_seed(seed, "defender"), "cut", 0))
        order = numpy_stream(seed, "private numbering").permutation(len(trial.rows))
        return noise.item() in view.gradients, (order == trial.rows).all()

    assert replays(trial.seed) == (True, True)
    assert replays(view.seed) == (False, False)


@pytest.mark.parametrize(
    ("knows", "defense"),
    [
        ((), EmbeddingNoise()),
        (("architecture",), NoGradients()),
        (tuple(SIDE_KNOWLEDGE), Bottleneck(protects="features")),
    ],
)
def test_a_feature_attack_gets_only_what_it_declares(knows, defense, measure, make_data):
    class Spy(FeatureAttack):
        def rebuild(self, view, side):
            Spy.handed = view, side
            return torch.zeros(len(view.labels), *view.shape)

    Spy.knows, data = knows, make_data()
    record = measure("features", defense, {"spy": Spy()}, data, ONE_EPOCH)
    side = Spy.handed[1]
    assert {name for name, value in vars(side).items() if value is not None} == set(knows)
    everything = np.concatenate([array.astype(np.float32) for array in arrays_behind(Spy.handed)])
    rows_held = np.isin(data.train.features[0], everything).all(1).sum()
    assert rows_held == (record.details["known_rows"] if "rows" in knows else 0)
    if side.bottom is not None:
        layers = zip(side.bottom.modules(), side.architecture.modules(), strict=True)
        assert not any(a.weight.equal(b.weight) for a, b in layers if isinstance(a, nn.Linear))
