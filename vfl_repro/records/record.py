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
from vfl_repro.records.swap import current, read_unmixed, replacing
from vfl_repro.records.tables import read_table, text_columns, write_table
from vfl_repro.support.files import write_text

FORMAT_VERSION = 1
SUMMARY = "summary.json"
REPORT = "report.html"
FAILED = "failed.txt"  # says why the folder's last job did not finish; a record beside it is older
UNLISTED_TEXT_COLUMNS = ("clients", "name", "holds")  # release 0.1.0 did not list them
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
    `identity` has a digest for each part that determined the result; release 0.1.0 stored none.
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


def write_record(folder: Path, record: Record, report: str | None = None) -> None:
    """Replace the record in `folder`, wholly or not at all, and then its page if one is given."""
    tables = {"rounds": record.rounds, **record.tables}
    summary = {name: getattr(record, name) for name in SUMMARY_FIELDS} | {
        "identity": record.identity,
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
        write_json(stage(SUMMARY), {"format_version": FORMAT_VERSION, **summary})
    if report is not None:
        write_text(folder / REPORT, report)


def _files_in(folder: Path) -> list[str]:
    """The page, tables and images of the record that is there now, which a new one may lack."""
    try:
        old = json.loads(current(folder, SUMMARY).read_bytes())
        own = [*(f"{name}.csv" for name in old["tables"]), *(f"{n}.png" for n in old["images"])]
    except (OSError, ValueError, KeyError, TypeError):
        own = []
    return [REPORT, *(name for name in own if Path(name).name == name)]


def read_record(folder: str | Path) -> Record:
    """The finished run in `folder`."""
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

    def table(name: str) -> pd.DataFrame:
        text = summary.get("text_columns", {}).get(name, UNLISTED_TEXT_COLUMNS)
        return read_table(current(folder, f"{name}.csv"), text)

    config = yaml.safe_load(current(folder, "config.yaml").read_text(encoding="utf-8-sig"))
    return Record(
        **{name: summary[name] for name in SUMMARY_FIELDS},
        identity=summary.get("identity", {}),
        rounds=table("rounds"),
        tables={name: table(name) for name in summary["tables"]},
        images={n: np.array(Image.open(current(folder, f"{n}.png"))) for n in summary["images"]},
        config=_replace_in_text(config, "\\${", "${"),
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
