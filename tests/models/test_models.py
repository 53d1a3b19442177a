from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch import nn

from vfl_repro import UserError
from vfl_repro.data import Digits
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.federation import trained as training
from vfl_repro.federation.batches import accuracy, take
from vfl_repro.models import OwnModel, PaperModel, SmallModel
from vfl_repro.models.winograd import SmallMapConv
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.runtime import seeded

CPU = torch.device("cpu")


def synthetic(shapes, classes=2, convert=lambda share: share):
    rng = np.random.default_rng(0)
    shares = tuple(convert(rng.normal(size=(8, *shape)).astype(np.float32)) for shape in shapes)
    split, clients = Split(shares, np.arange(8) % classes), tuple(Client("c") for _ in shapes)
    return VerticalData("made up", split, split, split, clients, ("c",) * classes, "0")


def weights_equal(first, second):
    other = second.state_dict()
    return all(torch.equal(value, other[name]) for name, value in first.state_dict().items())


@given(size=st.sampled_from([2, 3, 4]), batch=st.integers(1, 4), seed=st.integers(0, 99))
def test_the_fast_convolution_is_torchs(size, batch, seed):
    with seeded(seed):
        layer, maps = SmallMapConv(5, 3), torch.randn(batch, 5, size, size, requires_grad=True)
    fast, plain = layer(maps), nn.Conv2d.forward(layer, maps)
    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=0)
    gradients = [torch.autograd.grad(y.square().sum(), [maps, layer.weight]) for y in (fast, plain)]
    torch.testing.assert_close(*gradients, atol=5e-4, rtol=1e-4)


def test_the_fast_convolution_notices_new_weights():
    layer, maps = SmallMapConv(2, 2).requires_grad_(False), torch.ones(1, 2, 4, 4)
    layer(maps)
    layer.load_state_dict(SmallMapConv(2, 2).state_dict())
    torch.testing.assert_close(layer(maps), nn.Conv2d.forward(layer, maps), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("task", "top", "data", "linear_layers"),
    [
        ("credit", "standard", synthetic([(3,), (4,)]), 3),
        ("real_sim", "standard", synthetic([(9,)] * 3, convert=sparse.csr_matrix), 4),
        ("real_sim", "deep", synthetic([(9,)] * 3), 7),
        ("real_sim", "dropout", synthetic([(9,)] * 3), 7),
        ("fashion_mnist", "standard", synthetic([(1, 28, 1)] * 28, 8), 3),
        ("cifar10", "standard", synthetic([(3, 4, 32)] * 8, 8), 3),
        ("cifar10", "standard", synthetic([(3, 32, 11), (3, 32, 11), (3, 32, 10)], 8), 3),
        ("caltech7", "standard", synthetic([(5,), (7,)], 7), 9),
        ("imdb", "standard", synthetic([(12,)] * 6), 3),
    ],
)
def test_each_paper_model_has_its_layers_and_takes_gradients(task, top, data, linear_layers):
    federation = PaperModel(task, top).build(data)
    assert sum(isinstance(layer, nn.Linear) for layer in federation.top.modules()) == linear_layers
    logits = federation(take(data.train.features, np.arange(4), CPU))
    assert logits.shape == (4, len(data.class_names))
    nn.functional.cross_entropy(logits, torch.tensor([0, 1, 0, 1])).backward()
    assert all(parameter.grad is not None for parameter in federation.parameters())
    assert identify(federation.top) is not None  # or none of its outcomes could be stored


def test_the_fashion_mnist_top_has_the_published_widths():
    top = PaperModel("fashion_mnist").build(synthetic([(1, 28, 4)] * 7, 8)).top
    channels = [layer.out_channels for layer in top.modules() if isinstance(layer, nn.Conv2d)]
    assert channels == [128, 128, 256, 256, 256, 512, 512, 512]
    assert next(m for m in top.modules() if isinstance(m, nn.Linear)).in_features == 512 * 2 * 2


def test_the_default_model_is_accurate():
    data = Digits().load()
    assert accuracy(SmallModel().federation(data, CPU), data.test) > 0.95


def test_weights_are_trained_once_and_keyed_by_content(empty_home, monkeypatch):
    data, state = synthetic([(3,), (4,)]), torch.get_rng_state()
    first = SmallModel(epochs=2).federation(data, CPU)
    assert torch.equal(state, torch.get_rng_state())

    (path,) = (empty_home / "weights").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:100])
    assert weights_equal(first, SmallModel(epochs=2).federation(data, CPU))

    monkeypatch.setattr(training._Epochs, "fit", lambda *_: 1 / 0)
    assert weights_equal(first, SmallModel(epochs=2).federation(data, CPU))
    relabelled = replace(data, train=Split(data.train.features, 1 - data.train.labels))
    with pytest.raises(ZeroDivisionError):
        SmallModel(epochs=2).federation(relabelled, CPU)


def test_interrupted_training_resumes_to_the_same_weights(empty_home, monkeypatch, tmp_path):
    data, model = synthetic([(9,)] * 3), PaperModel("real_sim", epochs=5, batch_size=4)
    epochs = []

    def counting(*_):
        epochs.append(1)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return len(epochs)  # ever better, so that the last epoch is kept

    monkeypatch.setattr(training, "accuracy", counting)
    monkeypatch.setattr("vfl_repro.support.checkpoint.Checkpoint.is_due", True)
    with pytest.raises(KeyboardInterrupt):
        model.federation(data, CPU)
    resumed = model.federation(data, CPU)
    assert len(epochs) == 6
    monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / "other"))
    assert weights_equal(resumed, model.federation(data, CPU))


def test_a_pickled_checkpoint_is_refused(tmp_path):
    network = nn.Module()
    network.bottoms, network.top = nn.ModuleList([nn.Linear(1, 1)]), nn.Linear(1, 2)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    with pytest.raises(UserError, match="Pickled checkpoints are never loaded"):
        OwnModel(network, tmp_path / "model.pt")


def test_the_authors_third_pool_leaves_512_values():
    top = PaperModel("fashion_mnist", pools=3).build(synthetic([(1, 28, 4)] * 7, 8)).top
    assert next(m for m in top.modules() if isinstance(m, nn.Linear)).in_features == 512


def test_the_kept_epoch_is_the_best_on_the_chosen_split(empty_home):
    data = synthetic([(3,), (4,)])
    data = replace(data, test=Split(data.test.features, 1 - data.test.labels))
    models = (SmallModel(epochs=30, select_on=split) for split in ("validation", "test"))
    on_validation, on_test = (accuracy(m.federation(data, CPU), data.test) for m in models)
    assert on_validation < on_test
