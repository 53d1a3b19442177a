import functools
import gc
import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import examples, processes, soak

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Tests run in parallel, and their models are too small to gain from threads.
THREADS = os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=soak.size(12, 25),
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' objects live to the end, so keep the garbage collector from walking them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Tests with processes go first: they are the longest, and so share one worker's server."""
    items.sort(key=lambda item: not {"forked", "fresh_cli"} & set(item.fixturenames))


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """One cache for the session, so that each model trains once, and never the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        patch.setenv("VFL_REPRO_HOME", str(home))
        for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(home / "wandb"))
        yield home


@pytest.fixture(autouse=True)
def threads_as_before():
    """A job's `threads` outlasts it, and spare threads would slow every later test severalfold."""
    yield
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = THREADS
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(int(THREADS))


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data in ../shared/data is not here")
    return SHARED_DATA


@pytest.fixture(scope="session")
def composed():
    """`compose`, without the tenth of a second that it takes each time."""
    from tests.composing import compose

    return compose


@pytest.fixture
def run(composed, tmp_path_factory):
    """Run one job in this process, which spares the imports, and return its record."""
    from vfl_repro.studies.runner import run_job

    def run(*overrides, folder=None):
        overrides = ["logger=none", *map(str, overrides)]
        config, choices = composed(overrides)
        return run_job(config, folder or tmp_path_factory.mktemp("run"), choices, overrides)

    return run


@pytest.fixture
def hasty_student(monkeypatch):
    """For small tops without gradients, which a student learns from few rows or not at all."""
    monkeypatch.setattr("vfl_repro.evasion.student.ROWS", 1024)
    monkeypatch.setattr("vfl_repro.evasion.student.STEPS_PER_VALUE", 3)
    monkeypatch.setattr("vfl_repro.evasion.student.EFFORTS", [1])


@pytest.fixture
def brief_attacks(request, monkeypatch):
    """For tiny models, which fall to short searches as to long ones. A soak runs the long ones."""
    if soak.IS_ON:
        return
    request.getfixturevalue("hasty_student")
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 3)
    monkeypatch.setattr("vfl_repro.evasion.worst_case.LONGER_SEARCHES", (100, 200, 400))
    monkeypatch.setattr("vfl_repro.evasion.worst_case.BLIND_CORNERS", 64)
    monkeypatch.setattr("vfl_repro.inference.features.attacks.PATIENCE", 2)


@pytest.fixture
def hasty_solver(monkeypatch):
    """For tests that do not ask how well rows come back: each phase of `solve` runs only twice."""
    for name in ("CYCLES", "DISTORTED_CYCLES", "MATCHING_CYCLES"):
        monkeypatch.setattr(f"vfl_repro.leakage.rows.solver.{name}", 2)


@pytest.fixture
def forked(tmp_path):
    """Run Python code in `tmp_path`, in a process that has the libraries loaded."""
    return functools.partial(processes.run_forked, cwd=tmp_path)


@pytest.fixture
def cli(forked):
    """Run the real command in `tmp_path`, in a process that has the libraries loaded."""
    return functools.partial(forked, processes.COMMAND)


@pytest.fixture
def fresh_cli(tmp_path):
    """The same in a new interpreter. It takes seconds, so use it where start-up is the point."""

    def fresh_cli(*arguments, check=True, env=None):
        command = [sys.executable, "-m", "vfl_repro", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    return fresh_cli


@pytest.fixture
def run_guide(forked, tmp_path):
    """Run a page's examples in `tmp_path`, and return the summaries of their runs."""
    return lambda guide, *overrides: examples.run_examples(guide, tmp_path, *overrides)


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Write a user's modules, as a fresh process would find them."""
    folder = tmp_path / "plug_ins"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(folder) in str(vars(module).get("__file__")):
                del sys.modules[name]
        importlib.invalidate_caches()

    def write(**sources):
        for name, source in sources.items():
            path = folder.joinpath(*name.split("__")).with_suffix(".py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        forget()

    yield write
    forget()
