"""What figures, reports and tables call datasets, methods and settings."""

import re
from collections.abc import Iterable, Mapping

from vfl_repro.records.notes import STAND_IN, as_note

# A figure stores its numbers under these names, and its claims select by them.
STORED_NAMES = {
    "ets": "E-TS",
    "ts": "TS",
    "credit": "Credit",
    "real_sim": "Real-sim",
    "imdb": "IMDB",
    "fashion_mnist": "FashionMNIST",
    "caltech7": "Caltech-7",
    "linnaeus5": "Linnaeus 5",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "True": "given",
    "False": "not given",
}
# The options of config groups. Any other built-in one is its file's name, written as words.
NAMES = {name: shown for name, shown in STORED_NAMES.items() if name.islower()} | {
    "fixed": "Fixed arm",
    "ucb": "UCB",
    "linear_ts": "Linear TS",
    "nes": "NES",
    "sign_hunter": "SignHunter",
    "white_box": "White-box",
    "cafe": "CAFE",
    "dlg": "DLG",
    "tableak": "TabLeak",
    "unsplit": "UnSplit",
    "lenet": "LeNet",
    "none": "No defence",
    "manifold": "Manifold projection",
    "label_dp": "Label DP",
    "max_norm": "Max-norm",
    "quantization": "Quantisation",
    "vflip": "VFLIP",
}
STAND_INS = {"handwritten.mat": "UCI Multiple Features"}
# Settings that the papers have a symbol for.
SYMBOLS = {
    "threat.beta": "β",
    "threat.corrupt": "C",
    "threat.queries": "Q",
    "bandit.warmup": "t0",
}
METRIC_WORDS = {word: word.upper() for word in ("asr", "auc", "psnr", "ssim", "tpr")}
METRIC_WORDS |= {"r2": "R²", "epsilon": "ε"}


def option_name(option: str) -> str:
    """The name of a dataset, a method or another option of a config group."""
    if option in NAMES:
        return NAMES[option]
    is_file_name = option.islower() and option.isidentifier()
    return capitalised(option.replace("_", " ") if is_file_name else option)


def metric_name(metric: str) -> str:
    """A metric's key as a short heading: final_asr is "Final ASR"."""
    return capitalised(" ".join(METRIC_WORDS.get(word, word) for word in metric.split("_")))


def capitalised(text: str) -> str:
    """With a capital if it starts with a word, and not with a symbol or a setting: t0=2N."""
    return text[0].upper() + text[1:] if re.match(r"[a-z][a-z']+([ ,]|$)", text) else text


def stand_in_names(notes: Iterable[str]) -> dict[str, str]:
    """For each dataset that these notes say was replaced, the name of what stood in for it."""
    return {
        note.values["replaces"]: STAND_INS.get(note.values["name"], note.values["name"])
        for note in map(as_note, notes)
        if note.kind == STAND_IN and "replaces" in note.values
    }


def replaced(text: str, names: Mapping[str, str]) -> str:
    for old, new in names.items():
        text = text.replace(old, new)
    return text


def in_caption(note: str) -> str:
    """A note, with a stand-in under its own name and not its file's."""
    return replaced(note, STAND_INS) if as_note(note).kind == STAND_IN else note
