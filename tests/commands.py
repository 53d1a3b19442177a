"""The command in this process, for tests to which its start and its end do not matter."""

import contextlib
import io
import os
import subprocess
import sys
from unittest.mock import patch

from vfl_repro import cli


def command(*arguments, cwd, check=True):
    """Like `vfl-repro ARGUMENTS`. With `check`, it must succeed. `caplog` gets what it logs."""
    argv = ["vfl-repro", *map(str, arguments)]
    stdout = io.StringIO()
    stderr = io.StringIO()
    status = 0
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        patch.object(sys, "argv", argv),
        patch.dict(os.environ),
        patch.dict(cli._loaded, clear=True),
        patch("signal.signal"),
        patch("logging.config.dictConfig"),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code or 0
    if isinstance(status, str):
        print(status, file=stderr)
        status = 1
    assert not check or status == 0, stdout.getvalue() + stderr.getvalue()
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
