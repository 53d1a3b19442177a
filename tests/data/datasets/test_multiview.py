import hashlib
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from vfl_repro.data import Caltech7, Multiview, limits
from vfl_repro.data.datasets import multiview
from vfl_repro.data.readers.matlab import read_views
from vfl_repro.errors import UserError

RNG = np.random.default_rng(0)
VIEWS = [RNG.normal(size=(30, width)) for width in (3, 30, 5)]
LABELS = np.arange(30) // 10 + 1


def cell(items, shape=(1, -1)):
    array = np.empty(len(items), dtype=object)
    for place, item in enumerate(items):
        array[place] = item
    return array.reshape(shape)


@pytest.fixture
def save(tmp_path):
    def save(**variables):
        savemat(tmp_path / "views.mat", variables, do_compression=True)
        return tmp_path / "views.mat"

    return save


def assert_reads_right(path):
    views, labels = read_views(path)
    np.testing.assert_array_equal(labels, LABELS)
    for view, expected in zip(views, VIEWS, strict=True):
        np.testing.assert_array_equal(view, expected)


@pytest.mark.parametrize(
    "variables",
    [
        {"X": cell(VIEWS), "Y": LABELS[:, None]},
        {"X": cell(VIEWS, (-1, 1)), "y": LABELS, "lenSmp": np.arange(3), "about": "text"},
        {"fea": cell([view.T for view in VIEWS]), "gnd": LABELS.astype(np.uint8)},
        {
            "data": cell([sparse.csc_matrix(view) for view in VIEWS]),
            "truelabel": cell([LABELS] * 3),
        },
    ],
)
def test_layouts_from_the_field(save, variables):
    assert_reads_right(save(**variables))


def test_matlab_7_3(tmp_path):
    path = tmp_path / "views.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        nodes = [
            file.create_dataset(f"#refs#/{n}", data=view.T) for n, view in enumerate(VIEWS[:2])
        ]
        matrix, group = sparse.csc_matrix(VIEWS[2]), file.create_group("#refs#/sparse")
        group.update(data=matrix.data, ir=matrix.indices, jc=matrix.indptr)
        group.attrs["MATLAB_sparse"] = 30
        file.create_dataset(
            "X", data=[[node.ref] for node in (*nodes, group)], dtype=h5py.ref_dtype
        )
        file["Y"] = LABELS[None].astype(float)
    assert_reads_right(path)


def test_each_view_is_a_named_client(save):
    path = save(X=cell(VIEWS), Y=LABELS)
    data = Multiview(path=path, names=["colour", "shape", "text"]).load()
    assert [client.name for client in data.clients] == ["colour", "shape", "text"]
    assert [share.shape for share in data.train.features] == [(18, 3), (18, 30), (18, 5)]
    halves = Multiview(path=path, clients=2).load()
    assert halves.clients[1].holds == ("view 2", "view 3")
    np.testing.assert_array_equal(np.hstack(halves.test.features), np.hstack(data.test.features))
    with pytest.raises(UserError, match="has 3 views"):
        Multiview(path=path, names=["colour"]).load()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"X": VIEWS[0], "Y": LABELS}, "no numeric cell array"),
        ({"X": cell(VIEWS)}, "no numeric vector of labels"),
        ({"X": cell(VIEWS), "a": LABELS, "b": LABELS}, r"more than one vector of labels \(a, b\)"),
        ({"X": cell(VIEWS), "Y": LABELS[1:]}, "View 1 .* 29 labels"),
        ({"X": cell([VIEWS[0], VIEWS[2] * np.inf]), "Y": LABELS}, "View 2 .* infinite"),
        ({"X": cell(VIEWS), "Y": LABELS * 0}, "only one class"),
    ],
)
def test_mistakes_name_their_cause(save, variables, message):
    with pytest.raises(UserError, match=message):
        Multiview(path=save(**variables)).load()


def test_truncated_and_oversized_files_are_refused(save, write, monkeypatch):
    path = save(X=cell([np.zeros((30, 1000))]), Y=LABELS)
    with pytest.raises(UserError, match="truncated"):
        read_views(write(path.read_bytes()[:300]))
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    with pytest.raises(UserError, match="size limit"):
        read_views(path)


def test_caltech7_is_checked_and_known_by_its_shape(save, site, monkeypatch):
    views = [np.zeros((1474, width), np.uint8) for width in (48, 40, 254, 1984, 512, 928)]
    content = save(X=cell(views), y=np.arange(1474) % 7).read_bytes()
    url = site.publish("Caltech101-7.mat", content).url
    monkeypatch.setattr(Caltech7, "remotes", (replace(Caltech7.remotes[0], url=url),))
    with pytest.raises(UserError, match="wrong checksum"):
        Caltech7().load()
    blob = hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()
    monkeypatch.setattr(multiview, "CALTECH_GIT_BLOB", blob)
    data = Caltech7().load()
    assert (data.clients[3].name, data.notes) == ("HOG", ())


def test_the_stand_in_is_named(shared_data):
    data = Caltech7(root=shared_data).load()
    assert [share.shape[1] for share in data.train.features] == [240, 76, 216, 47, 64, 6]
    assert "stand-in, not Caltech-7: handwritten.mat" in data.notes[0]
