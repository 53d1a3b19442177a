"""The run record: the source of truth of which reports, figures and wandb are views."""

import json
import math
import platform
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from PIL import Image

from vfl_repro.errors import UserError
from vfl_repro.records.notes import load_notes, store_notes
from vfl_repro.records.swap import current, read_unmixed, replacing
from vfl_repro.records.tables import read_table, text_columns, write_table
from vfl_repro.records.upgrade import upgrade_record
from vfl_repro.support.files import write_text

FORMAT_VERSION = 2
SUMMARY = "summary.json"
REPORT = "report.html"
FAILED = "failed.txt"  # says why the folder's last job did not finish; a record beside it is older
PACKAGES = ("vfl-repro", "torch", "pytorch-lightning", "numpy", "hydra-core", "transformers")
# The fields of a record that its summary holds just as they are.
SUMMARY_FIELDS = (
    "study",
    "metrics",
    "data_checksum",
    "device",
    "date",
    "seconds",
    "versions",
    "details",
    "choices",
    "overrides",
    "identity",
)


def package_versions() -> dict[str, str]:
    versions = {package: metadata.version(package) for package in PACKAGES}
    return {"python": platform.python_version(), **versions}


@dataclass
class Record:
    """One finished run.

    Args:
        study: The study's name.
        metrics: Its results, by name.
        rounds: A row for each round.
        notes: Sentences on what limits the results or departs from a paper. In a record that was
            read, each also has a `kind` and `values`.
        data_checksum: The checksum of its data.
        device: Where it ran.
        details: Whatever else its report needs, as JSON.
        tables: Further data frames. Each is stored as NAME.csv.
        images: Arrays of uint8, height × width or height × width × 3. Each is stored as NAME.png.
        config: Its resolved config.
        choices: The option that was chosen in each config group.
        overrides: The keys that its command overrode.
        seconds: How long it took.
        versions: The releases of Python and of the main packages.
        identity: A digest of each part that determined the result.
        date: When it finished, in ISO 8601 and UTC. Older records have none.
    """

    study: str
    metrics: dict[str, Any]
    rounds: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    data_checksum: str | None = None
    device: str = "cpu"
    details: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    images: dict[str, np.ndarray] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=package_versions)
    identity: dict[str, str] = field(default_factory=dict)
    date: str | None = None


def write_record(folder: Path, record: Record, report: str | None = None) -> None:
    """Replace the record in `folder`, wholly or not at all, and then its page if one is given."""
    tables = {"rounds": record.rounds, **record.tables}
    summary = {
        "format_version": FORMAT_VERSION,
        **{name: getattr(record, name) for name in SUMMARY_FIELDS},
        **store_notes(record.notes),
        "tables": list(record.tables),
        "images": list(record.images),
        "text_columns": {name: text_columns(table) for name, table in tables.items()},
    }
    with replacing(folder, SUMMARY, _files_in(folder)) as stage:
        write_text(stage("config.yaml"), config_text(record.config))
        for name, table in tables.items():
            write_table(stage(f"{name}.csv"), table)
        for name, image in record.images.items():
            Image.fromarray(image).save(stage(f"{name}.png"), format="png")
        write_json(stage(SUMMARY), summary)
    if report is not None:
        write_text(folder / REPORT, report)


def _files_in(folder: Path) -> list[str]:
    """The page, tables and images of the record that is there now, which a new one may lack."""
    try:
        old = json.loads(current(folder, SUMMARY).read_bytes())
        own = [f"{name}.csv" for name in old["tables"]]
        own += [f"{name}.png" for name in old["images"]]
    except (OSError, ValueError, KeyError, TypeError):
        own = []
    return [REPORT, *(name for name in own if Path(name).name == name)]


def read_record(folder: str | Path) -> Record:
    """The record of a finished run, written by this release or by an earlier one.

    Args:
        folder: The run's output folder, which holds `summary.json`.
    """
    folder = Path(folder)
    try:
        return read_unmixed(folder, SUMMARY, lambda: _read(folder))
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        raise UserError(
            f"{folder} holds no whole run record ({type(error).__name__}: {error}). Run it again."
        ) from error


def _read(folder: Path) -> Record:
    summary = json.loads(current(folder, SUMMARY).read_text(encoding="utf-8-sig"))
    if summary["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} was written by a newer vfl-repro (format {summary['format_version']}). "
            "Upgrade to read it."
        )
    config = yaml.safe_load(current(folder, "config.yaml").read_text(encoding="utf-8-sig"))
    config = _replace_in_text(config, "\\${", "${")
    summary, config = upgrade_record(summary, config)

    def table(name: str) -> pd.DataFrame:
        return read_table(current(folder, f"{name}.csv"), summary["text_columns"][name])

    def image(name: str) -> np.ndarray:
        return np.array(Image.open(current(folder, f"{name}.png")))

    return Record(
        **{name: summary[name] for name in SUMMARY_FIELDS},
        notes=load_notes(summary),
        rounds=table("rounds"),
        tables={name: table(name) for name in summary["tables"]},
        images={name: image(name) for name in summary["images"]},
        config=config,
    )


def config_text(config: dict[str, Any]) -> str:
    # Escaped, so that Hydra does not take a user's text for an interpolation on a rerun.
    escaped = _replace_in_text(config, "${", "\\${")
    return yaml.safe_dump(escaped, sort_keys=False, allow_unicode=True)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(plain(content), indent=2, ensure_ascii=False) + "\n")


def plain(value: Any) -> Any:
    """`value` in strict JSON's types. A number that is not finite becomes None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _replace_in_text(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replace_in_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_in_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
