import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from vfl_repro.data import downloads


@pytest.fixture(autouse=True)
def only_loopback_downloads(monkeypatch, tmp_path):
    """Each test has an empty cache, and none can reach a dataset's real address."""
    real = downloads._download

    def guarded(verify, url, *rest):
        if not url.startswith("http://127.0.0.1:"):
            pytest.fail(f"A test tried to download {url}")
        real(verify, url, *rest)

    monkeypatch.setattr(downloads, "_download", guarded)
    monkeypatch.setattr(downloads, "RETRIES", 0)
    monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / "home"))


class Site:
    """Serves `files`. Only half arrives, once for each time that a name is in `cut`."""

    def __init__(self):
        self.files, self.cut, self.requests, self.url = {}, [], [], ""

    def publish(self, name, content):
        self.files[name] = content
        return downloads.Remote(f"{self.url}{name}", hashlib.sha256(content).hexdigest())


@pytest.fixture
def site(monkeypatch):
    site = Site()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            site.requests.append(name)
            if name not in site.files:
                self.send_error(404)
                return
            content = site.files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if name in site.cut:
                site.cut.remove(name)
                content = content[: len(content) // 2]
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        site.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        server.shutdown()


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def tar_of():
    def tar_of(files):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return packed.getvalue()

    return tar_of


@pytest.fixture
def loans():
    rng, rows = np.random.default_rng(0), 40
    return pd.DataFrame(
        {
            "age": rng.integers(18, 70, rows),
            "balance": rng.normal(0, 40_000, rows).round(2),
            "weight": rng.uniform(50, 99, rows).round(3),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
            "city": rng.choice(["Zürich", "Paris", "New York"], rows),
            "member": rng.choice([True, False], rows),
            "outcome": rng.choice(["good", "bad"], rows),
        }
    )


@pytest.fixture
def assert_same():
    def assert_same(one, other):
        for field in ("checksum", "clients", "class_names"):
            assert getattr(one, field) == getattr(other, field)
        for name in ("train", "validation", "test"):
            first, second = getattr(one, name), getattr(other, name)
            np.testing.assert_array_equal(first.labels, second.labels)
            for left, right in zip(first.features, second.features, strict=True):
                assert left.shape == right.shape
                assert (left != right).sum() == 0

    return assert_same
