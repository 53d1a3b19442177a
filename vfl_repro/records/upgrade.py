"""What older releases stored, lifted to today's form once, on loading.

The rest of the package knows only today's formats, and only this module reads a note's words.
"""

import copy
import logging
import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from vfl_repro.records.notes import HINT, PARTIAL_DATA, PROTOCOL, STAND_IN, Note, store_notes
from vfl_repro.support.identity import is_ours

if TYPE_CHECKING:
    import pandas as pd

Config = dict[str, Any]
CONFIG_VERSION = 2  # as conf/config.yaml states it

# Keys that an old config may lack, each with the value that keeps its behaviour. They are listed
# by study, or by the `_target_` that takes them.
ADDED: dict[str, Config] = {
    "evasion": {
        "protocol": "strict",
        "asr_over": "attacked",
        "threat.one_target": False,
        "threat.range": "sample",
        "threat.bound_on": "rows",
        "threat.clamp": False,
        "threat.success": "any_row",
        "threat.reach": "bounded",
        "threat.trusted": [],
        "threat.clip": None,
        "threat.share": 1.0,
        "certify": False,
        "cross_check": [],
        "bracket": 100,
        "export": None,
        "evidence": None,
        "positive": None,
        "threshold": None,
        "threat.fixed": [],
    },
    "audit": {"messages": None, "positive": None, "threshold": None, "threat.fixed": []},
    "inference": {"messages": None, "reference_pairs": 4},
    "simulation": {"protocol": "strict"},
    "leakage": {"protocol": "strict", "batch_statistics": True, "peer": True},
    "vfl_repro.bandits.EmpiricalMaxTS": {"maximum": "real", "competitive": "paper"},
    "vfl_repro.evasion.Nes": {"units": "bound", "noise": "shared"},
    "vfl_repro.leakage.cafe.Cafe": {"gate": "image", "batch_xi": 0.128},
    "vfl_repro.models.PaperModel": {"pools": 2, "select_on": "validation"},
    "vfl_repro.models.SmallModel": {"select_on": "validation", "weight_decay": 0.0},
    "vfl_repro.models.cafe.Cafe": {"final_relu": False},
}

# Each public module, and the modules under which old configs name its classes. The Python calls
# wrote the module that defined a class.
FORMER_MODULES = {
    "bandits": ["bandits.baselines", "bandits.linear", "bandits.thompson"],
    "evasion": [
        "evasion.attacks.corner",
        "evasion.attacks.label_search",
        "evasion.attacks.nes",
        "evasion.attacks.sign_hunter",
        "evasion.attacks.square",
        "evasion.attacks.white_box",
        "evasion.defenses.manifold",
        "evasion.defenses.randomised",
        "evasion.defenses.restricted",
        "evasion.defenses.training.adversarial",
        "evasion.defenses.training.certified",
        "evasion.defenses.training.vote",
        "evasion.server",
    ],
    "inference": [
        "inference.defenses.embedding_noise",
        "inference.defenses.gradient_noise",
        "inference.defenses.label_dp",
        "inference.defenses.marvell",
        "inference.defenses.no_gradients",
        "inference.defenses.penalties",
        "inference.defenses.small_messages",
        "inference.features.decoder",
        "inference.features.inversion",
        "inference.labels.embeddings",
        "inference.labels.gradients",
    ],
    "leakage.cafe": ["leakage.inversions.cafe"],
    "leakage.layouts": ["federation.layouts"],
    "leakage.privacy": ["leakage.privacy.clipping"],
    "leakage.single_batch": ["leakage.inversions.single_batch"],
    "leakage.solve": ["leakage.inversions.solve.method"],
    "leakage.tableak": ["leakage.inversions.rows.tableak"],
}
MOVED = {
    f"vfl_repro.{former}": f"vfl_repro.{public}"
    for public, formers in FORMER_MODULES.items()
    for former in formers
}

# Alone, the label attacks that were once the default miss leaks that the later ones find.
FORMER_LABEL_ATTACKS = {
    "norm",
    "direction",
    "clusters",
    "axes",
    "norm_across",
    "direction_across",
    "clusters_across",
    "weighted_clusters_across",
    "axes_across",
    "sign",
    "embeddings",
    "embedding_clusters",
    "completion",
}
LATER_LABEL_ATTACKS = {
    "pursuit": {"_target_": "vfl_repro.inference.Pursuit"},
    "mixture": {"_target_": "vfl_repro.inference.Mixture"},
}

UNLISTED_TEXT_COLUMNS = ["clients", "name", "holds"]  # in records that do not list theirs
DEFAULT_QUERIES = 2000
WORDS_OF_KINDS = {
    "stand-in": STAND_IN,
    "Not the complete": PARTIAL_DATA,
    "As in the E-TS authors' code": PROTOCOL,
    "No robust_accuracy": HINT,
}
NAMED_STAND_IN = re.compile(r"A stand-in, not (.+?): (?:([^:]+?) has [\d,]+ samples)?")
# What differs among the runs of a figure, so that its caption leaves it out.
NOT_IN_CAPTION = re.compile(
    r" Intervals over seeds.*|[\d,]+ (?=batches that hold it at most)|(?<=that hold it) at most"
)
# A figure joined the notes on each dataset into one text. It is split before these.
BEFORE_DATA_NOTE = re.compile(r"(?<=\.) (?=Not the complete|A stand-in, not|The encoder is)")

log = logging.getLogger(__name__)


def upgrade_config(config: Config, overrides: Iterable[str] = ()) -> Config:
    """A config of any release, ready to run today.

    Args:
        config: A plain, resolved config. It is left as it is.
        overrides: The command's overrides, such as `threat.clip=true`. What they state stands.
    """
    config = with_todays_keys(config)
    stated = {override.lstrip("+").partition("=")[0] for override in overrides}
    if _clips_by_default(config) and "threat.clip" not in stated:
        config["threat"]["clip"] = None
        log.warning(
            "This config is from a release that assumed a clip for your own model. None is "
            "assumed now. If your server clips, add threat.clip=true."
        )
    label_attacks = _section(config, "label_attack")
    if "config_version" not in config and label_attacks.keys() >= FORMER_LABEL_ATTACKS:
        label_attacks.update(copy.deepcopy(LATER_LABEL_ATTACKS))
    return config | {"config_version": CONFIG_VERSION}


def with_todays_keys(config: Config) -> Config:
    """A stored config in today's names, meaning just what it meant when it ran."""
    config = copy.deepcopy(dict(config))
    study = config.get("study")
    if isinstance(study, str):
        _add_keys(config, ADDED.get(study, {}))
    for part in list(_parts(config)):
        module, dot, name = part["_target_"].rpartition(".")
        part["_target_"] = MOVED.get(module, module) + dot + name
        _add_keys(part, ADDED.get(part["_target_"], {}))
    model = _section(config, "model")
    built_in = is_ours(str(model.get("_target_"))) and "network" not in model
    if built_in and _clips_by_default(config):
        config["threat"]["clip"] = None  # which for a built-in model means the same
    return config


def upgrade_record(summary: dict[str, Any], config: Config) -> tuple[dict[str, Any], Config]:
    """The content of a record's `summary.json` and `config.yaml`, in today's format."""
    summary = {"date": None} | summary
    if summary["format_version"] > 1:
        return summary, config
    tables = ["rounds", *summary["tables"]]
    defaults = {"identity": {}, "text_columns": dict.fromkeys(tables, UNLISTED_TEXT_COLUMNS)}
    notes = store_notes(_typed(text) for text in summary["notes"])
    return defaults | summary | notes, with_todays_keys(config)


def upgrade_export(about: dict[str, Any]) -> dict[str, Any]:
    """The description of an exported model, in today's format."""
    return {"schema": None, "decision": {}} | about


def upgrade_evidence(about: dict[str, Any]) -> dict[str, Any]:
    """The description of a run's evidence, in today's format."""
    return {"decision": {}} | about


def upgrade_figure(
    facts: dict[str, Any], data: "pd.DataFrame"
) -> tuple[dict[str, Any], "pd.DataFrame"]:
    """The content of a figure's `figure.json` and `data.csv`, in today's format."""
    version = facts["format_version"]
    if version < 2:
        # There was one protocol, and one seed varied, or none in a figure of images.
        seed = "model.seed" if facts["name"] == "ets_table1" else "seed"
        of_images = data["measure"].str.startswith("psnr").any()
        facts = facts | {"protocol": "strict", "redrawn": [] if of_images else [seed]}
        data = _censored(data, facts.get("reduced", []))
    if version < 3:
        texts = [
            text for joined in facts.get("notes", []) for text in BEFORE_DATA_NOTE.split(joined)
        ]
        facts = facts | store_notes(_typed(text) for text in texts)
    if not facts["redrawn"]:
        data = data.assign(replicate=0)  # one run's images were numbered as if they were replicates
    return facts, data


def _parts(node: Any) -> Iterator[Config]:
    """Every mapping with a `_target_`, at any depth."""
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield node
        for child in node.values():
            yield from _parts(child)
    elif isinstance(node, list):
        for child in node:
            yield from _parts(child)


def _section(config: Config, group: str) -> Config:
    """Empty if it is missing or malformed, which the study then reports."""
    section = config.get(group)
    return section if isinstance(section, dict) else {}


def _add_keys(config: Config, added: Config) -> None:
    for path, value in added.items():
        group, _, key = path.rpartition(".")
        section = _section(config, group) if group else config
        section.setdefault(key, copy.copy(value))


def _clips_by_default(config: Config) -> bool:
    """Configs without a version are from when `threat.clip` was true unless a user said not."""
    return "config_version" not in config and _section(config, "threat").get("clip") is True


def _typed(text: str) -> Note:
    """An old note, with the kind and values that its words show."""
    values = {}
    if stand_in := NAMED_STAND_IN.search(text):
        values = {"replaces": stand_in[1], "name": stand_in[2] or "Stand-in images"}
    if NOT_IN_CAPTION.search(text):
        values["caption"] = NOT_IN_CAPTION.sub("", text)
    for words, kind in WORDS_OF_KINDS.items():
        if words in text:
            return Note(text, kind, **values)
    return Note(text, **values)


def _censored(data: "pd.DataFrame", reduced: list[str]) -> "pd.DataFrame":
    """The first format stored the whole budget where it was never enough."""
    budgets = re.findall(r"(?:^|; )threat\.queries=(\d+)", "; ".join(reduced))
    budget = int(budgets[-1]) if budgets else DEFAULT_QUERIES
    never = (data["measure"] == "queries_to_half") & (data["value"] == budget)
    return data.assign(value=data["value"].mask(never, math.inf))
