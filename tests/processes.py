"""Python in a process of its own, without the seconds that importing the libraries takes.

A server imports them once and forks a child for each call. It imports nothing of ours, so each
child loads vfl_repro afresh, with its own arguments, folder, environment and output.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = "import runpy; runpy.run_module('vfl_repro', run_name='__main__', alter_sys=True)"
LIBRARIES = [
    "hydra",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "pandas",
    "pydantic.type_adapter",
    "pytest",  # each child imports its parent's main module
    "pytorch_lightning",
    "rich.table",
    "scipy.stats",
    "sklearn.datasets",
    "sklearn.ensemble",
    "torch._dynamo",  # the first optimiser would import it
    "wandb",
]

if sys.platform == "linux":
    CONTEXT = multiprocessing.get_context("forkserver")
    CONTEXT.set_forkserver_preload(LIBRARIES)
else:  # where forking with these libraries is unsafe or impossible
    CONTEXT = multiprocessing.get_context("spawn")


def run_forked(code, *arguments, cwd, env=None, check=True):
    """Like `python -c CODE ARGUMENTS`. With `check`, it must succeed."""
    argv = ["-c", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        child = CONTEXT.Process(
            target=_run, args=(code, argv, cwd, dict(env or os.environ), outputs)
        )
        child.start()
        child.join()
        stdout, stderr = (path.read_text() for path in outputs)
    assert not check or child.exitcode == 0, stdout + stderr
    return subprocess.CompletedProcess(argv, child.exitcode, stdout, stderr)


def _run(code, argv, cwd, environment, outputs):
    gc.freeze()  # a collection would copy every page that the child shares with the server
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    folders = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [str(Path(folder).resolve()) for folder in folders]
    if code != COMMAND:  # the installed command does not import from the working folder
        sys.path.insert(0, str(Path.cwd()))
    sys.argv = argv
    exec(code, {"__name__": "__main__"})
