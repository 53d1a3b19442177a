import bz2
from dataclasses import replace

import pytest
from scipy import sparse

from vfl_repro.data import Libsvm, RealSim
from vfl_repro.data.datasets import libsvm
from vfl_repro.data.readers.libsvm import read_libsvm
from vfl_repro.errors import UserError
from vfl_repro.support import cache

TEXT = "+1 1:0.5 4:-2\n-1 2:1e1\n-1\n+1 3:7\n"
SAVED = {
    "clean": TEXT,
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": TEXT.replace("\n", "\r"),
    "utf-16": TEXT.encode("utf-16"),
    "comments": ("# Données\n\n" + TEXT.replace("\n", " # note\n")).encode("cp1252"),
    "spaces": TEXT.replace(" ", " \t\u00a0").replace(":", " : ").replace("-", "\u2212"),
    "from zero": "1 0:0.5 3:-2\n-1 qid:3 1:10\n-1\n1.0 2:7",
    "bzip2": bz2.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_like_the_clean_file(write, form):
    features, labels = read_libsvm(write(SAVED[form]))
    assert features.toarray().tolist() == [[0.5, 0, 0, -2], [0, 10, 0, 0], [0] * 4, [0, 0, 7, 0]]
    assert labels.tolist() == [1, -1, -1, 1]


@pytest.mark.parametrize(
    "line",
    [
        "1 2:0,5",
        "1 3:1 2:1",
        "1 2: 3:1",
        "spam 1:1",
        "1 1:inf",
        "1 1:1e39",
        "nan 1:1",
        "1 99999999:1",
        "1 99999999999:1",
    ],
)
def test_a_bad_line_is_named(write, line):
    with pytest.raises(UserError, match="line 7: "):
        read_libsvm(write(f"# note\n\n{TEXT}{line}\n{TEXT}"))


def test_shares_stay_sparse_and_are_scaled_on_request(write):
    scaled, raw = (Libsvm(path=write(TEXT * 10), clients=2, scale=s).load() for s in (True, False))
    assert all(isinstance(share, sparse.csr_matrix) for share in scaled.test.features)
    assert [client.name for client in scaled.clients] == ["features 1-2", "features 3-4"]
    assert (scaled.train.features[0].max(), raw.train.features[0].max()) == (1, 10)
    assert scaled.class_names == ("-1", "1")


def test_one_class_and_too_many_clients_are_refused(write):
    with pytest.raises(UserError, match="only one class"):
        Libsvm(path=write("1 1:1 4:1\n" * 20)).load()
    with pytest.raises(UserError, match="more than the 4 features"):
        Libsvm(path=write(TEXT * 10), clients=5).load()


def test_real_sim_is_downloaded_only_if_it_has_its_shape(site, monkeypatch):
    served = site.publish("real-sim.bz2", bz2.compress(TEXT.encode() * 10))
    monkeypatch.setattr(RealSim, "remotes", (replace(RealSim.remotes[0], url=served.url),))
    with pytest.raises(UserError, match="40 rows and should have 72,309"):
        RealSim().load()
    assert not (cache.folder("downloads") / "real-sim.bz2").exists()
    monkeypatch.setattr(libsvm, "REAL_SIM_ROWS", 40)
    data = RealSim().load()
    assert sum(share.shape[1] for share in data.train.features) == 20_958
    assert data.notes == ()


def test_the_real_sim_sample_is_named(shared_data):
    data = RealSim(root=shared_data).load()
    assert [share.shape[1] for share in data.test.features] == [2096] * 8 + [2095] * 2
    assert "a sample of 3,000" in data.notes[0]
