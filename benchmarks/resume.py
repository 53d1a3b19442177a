"""What a finished sweep costs to resume, with built-in parts and with plug-ins."""

import tempfile
from pathlib import Path

from benchmarks.common import Row
from benchmarks.processes import command_cost

SWEEP = "-m seed=range(10) rounds=200 threat.queries=200 logger=none plots=false"
# Each plug-in only derives from a built-in part, so that all sweeps do the same work.
PLUG_INS = {
    "bandit": ("vfl_repro.bandits", "EmpiricalMaxTS", ""),
    "attack": ("vfl_repro.evasion", "Nes", "independent = True"),
    "model": ("vfl_repro.models", "SmallModel", ""),
}


def run() -> list[Row]:
    rows = [_measure(group) for group in (None, *PLUG_INS)]
    built_in = rows[0]["resumed_cpu_seconds"]
    for row in rows:
        row["against_built_in"] = round(row["resumed_cpu_seconds"] / built_in, 1)
    return rows


def _measure(group: str | None) -> Row:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = [*SWEEP.split(), f"hydra.sweep.dir={folder / 'sweep'}"]
        if group:
            module, base, body = PLUG_INS[group]
            source = f"from {module} import {base}\nclass Mine({base}): {body or 'pass'}\n"
            (folder / "plug_in.py").write_text(source)
            arguments.append(f"{group}._target_=plug_in.Mine")
        setup = f"import sys; sys.path.append({name!r})"
        afresh = command_cost(arguments, setup, folder / "home").cpu_seconds
        written = _times_of_records(folder)
        resumed = command_cost(arguments, setup, folder / "home").cpu_seconds
        if _times_of_records(folder) != written:
            raise RuntimeError(f"With a plug-in {group}, finished jobs were redone.")
    return {
        "plug_in": group or "none",
        "afresh_cpu_seconds": round(afresh, 1),
        "resumed_cpu_seconds": round(resumed, 1),
        "against_afresh": round(resumed / afresh, 2),
    }


def _times_of_records(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.glob("sweep/*/summary.json")}
