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
from vfl_repro.records.tables import read_table, write_table
from vfl_repro.support.files import atomic_path, write_text

FORMAT_VERSION = 1
SUMMARY = "summary.json"
PACKAGES = ("vfl-repro", "torch", "pytorch-lightning", "numpy", "hydra-core", "transformers")
SUMMARY_FIELDS = (
    *("study", "metrics", "notes", "data_checksum", "device", "seconds"),
    *("versions", "details", "choices", "overrides"),
)


def package_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {p: metadata.version(p) for p in PACKAGES}


@dataclass
class Record:
    """One finished run.

    `notes` names each departure from the paper. `details` is whatever else its report needs, as
    JSON. Each of `tables` is stored as NAME.csv, and each of `images` (uint8, height × width, or
    × 3) as NAME.png. `choices` maps config groups to options; `overrides` lists overridden keys.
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


def write_record(folder: Path, record: Record, report: str) -> None:
    """Write the summary last, so that its presence means that the record is whole."""
    (folder / SUMMARY).unlink(missing_ok=True)
    write_text(folder / "config.yaml", config_text(record.config))
    for name, table in {"rounds": record.rounds, **record.tables}.items():
        write_table(folder / f"{name}.csv", table)
    for name, image in record.images.items():
        with atomic_path(folder / f"{name}.png") as scratch:
            Image.fromarray(image).save(scratch)
    write_text(folder / "report.html", report)
    summary = {name: getattr(record, name) for name in SUMMARY_FIELDS}
    summary |= {"tables": list(record.tables), "images": list(record.images)}
    write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION, **summary})


def read_record(folder: str | Path) -> Record:
    """The finished run in `folder`."""
    folder = Path(folder)
    try:
        summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8-sig"))
        if summary["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} was written by a newer vfl-repro (format {summary['format_version']}). "
                "Upgrade to read it."
            )
        config = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8-sig"))
        return Record(
            **{name: summary[name] for name in SUMMARY_FIELDS},
            rounds=read_table(folder / "rounds.csv"),
            tables={name: read_table(folder / f"{name}.csv") for name in summary["tables"]},
            images={
                name: np.array(Image.open(folder / f"{name}.png")) for name in summary["images"]
            },
            config=_replace_in_text(config, "\\${", "${"),
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        raise UserError(
            f"{folder} holds no whole run record ({type(error).__name__}: {error}). Run it again."
        ) from error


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
