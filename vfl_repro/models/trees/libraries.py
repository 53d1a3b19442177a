"""Reading the ensembles of XGBoost, LightGBM and scikit-learn, from objects and from files.

treelite reads the trees. What it leaves out is read here: the columns' names and categories, early
stopping, and the way to ask the library itself. Nothing is unpickled.
"""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.data import limits
from vfl_repro.data.readers.text import find_encoding
from vfl_repro.errors import UserError
from vfl_repro.federation.own.findings import users_code
from vfl_repro.federation.own.labels import predictions
from vfl_repro.models.trees.convert import Converted, convert, floor32
from vfl_repro.models.trees.ensemble import NUMERIC
from vfl_repro.models.trees.reading import Reading, columns_of, scoring

FORMATS = (
    'Save it with save_model("model.json") in XGBoost, or with booster_.save_model("model.txt") in '
    "LightGBM. Pickles are never loaded, so give a scikit-learn model as an object, in Python."
)
SCIKIT_LEARN = (
    "HistGradientBoostingClassifier",
    "GradientBoostingClassifier",
    "RandomForestClassifier",
    "ExtraTreesClassifier",
    "DecisionTreeClassifier",
)
SCORING_METHODS = ("predict_proba", "decision_function")
LIGHTGBM_ZERO = float(np.float32(1e-35))  # it reads a value of at most this size as 0
ZERO_IS_MISSING = 1  # in bits 2 and 3 of a LightGBM split's decision_type


def trees_in(top: Any) -> Any:
    """The library's object that `top` is, or whose scores it gives. None if there is none."""
    owner = getattr(top, "__self__", None)
    methods = ("predict", "inplace_predict") if type(owner).__name__ == "Booster" else ()
    model = owner if getattr(top, "__name__", "") in (*SCORING_METHODS, *methods) else top
    return model if _reader_of(model) else None


def _reader_of(model: Any) -> Callable[[Any], Reading] | None:
    """By the names of its classes, so that no library is imported that the user does not use."""
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if package == "xgboost" and kind.__name__ in ("Booster", "XGBModel"):
            return _from_xgboost
        if package == "lightgbm" and kind.__name__ in ("Booster", "LGBMModel"):
            return _from_lightgbm
        if package == "sklearn" and kind.__name__ in SCIKIT_LEARN:
            return _from_scikit_learn
    return None


def read_object(top: Any) -> Reading:
    model = trees_in(top)
    reader = _reader_of(model)
    if reader is None:
        raise UserError(
            "Without bottoms the top must be an ensemble of trees, and it is a "
            f"{type(top).__name__}. Give a model of XGBoost or LightGBM or the path of its file, "
            f"or one of scikit-learn's {', '.join(SCIKIT_LEARN)}. Of a pipeline give the last "
            "step, with the columns as that step gets them."
        )
    with users_code(lambda cause: f"The {type(model).__name__} cannot be read: {_plain(cause)}."):
        return reader(model)


def read_file(path: Path) -> Reading:
    """XGBoost's JSON or LightGBM's text."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of a saved model.")
    limits.require_bytes(path.stat().st_size, path)
    with users_code(lambda cause: f"{path} cannot be read: {_plain(cause)}. {FORMATS}"):
        content = path.read_bytes()
        try:
            text = content.decode(find_encoding(content, path)).lstrip("\ufeff").strip()
        except (UserError, UnicodeError):
            text = ""
        if text.startswith("{") and '"learner"' in text:
            return _from_xgboost_file(json.loads(text))
        if re.match(r"tree\s+version=", text):
            return _from_lightgbm_file(text)
    raise UserError(f"{path} is no model of XGBoost in JSON, or of LightGBM in text. {FORMATS}")


def _plain(cause: str) -> str:
    """Without the time and the place in its own source that a library puts first."""
    return re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", cause)[:200]


def _asking_treelite(reading: Reading, converted: Converted, zero: float = 0.0) -> Reading:
    """`zero` is the size up to which the library itself reads a value as 0."""
    import treelite

    def raw(rows: np.ndarray) -> np.ndarray:
        typed = np.where(np.abs(rows) <= zero, 0, rows).astype(converted.model.input_type)
        return treelite.gtil.predict(converted.model, typed, nthread=1, pred_margin=True)

    note = (
        f"{reading.library} is not installed, so the trees were checked and replayed on treelite's "
        "predictor. Install it to have that done on the library itself."
    )
    scores = scoring(converted, raw)
    return replace(reading, library="treelite", scores=scores, notes=[*reading.notes, note])


def _asking_estimator(reading: Reading, model: Any) -> Reading:
    """`model` has scikit-learn's interface."""
    if not hasattr(model, "classes_"):
        raise UserError(f"A {type(model).__name__} is no classifier. Give one that is.")

    def answers(frame: pd.DataFrame) -> np.ndarray:
        return pd.Index(model.classes_).get_indexer(model.predict(frame))

    return replace(reading, answers=answers, classes=model.classes_)


# XGBoost


def _from_xgboost(model: Any) -> Reading:
    import xgboost

    is_estimator = hasattr(model, "get_booster")
    booster = model.get_booster() if is_estimator else model
    document = json.loads(booster.save_raw("json").decode())
    reading, converted, rounds = _xgboost_trees(document, stops_early=is_estimator)
    missing = float(model.missing) if is_estimator else np.nan
    margins = partial(_xgboost_margins, booster, rounds, missing)
    reading = replace(reading, scores=scoring(converted, margins))
    if not np.isnan(missing):
        columns = [replace(column, missing=missing) for column in reading.columns]
        reading = replace(reading, columns=columns)
    if is_estimator:
        return _asking_estimator(reading, model)

    def answers(frame: pd.DataFrame) -> np.ndarray:
        given = xgboost.DMatrix(frame, enable_categorical=True)
        scores = booster.predict(given, output_margin=True)
        return predictions(scores.reshape(len(frame), -1), "logits")

    return replace(reading, answers=answers)


def _from_xgboost_file(document: Any) -> Reading:
    # Its scikit-learn classes predict with the trees up to the best round, and a Booster with all.
    stops_early = "scikit_learn" in document["learner"].get("attributes", {})
    reading, converted, rounds = _xgboost_trees(document, stops_early)
    if not find_spec("xgboost"):
        return _asking_treelite(reading, converted)
    import xgboost

    booster = xgboost.Booster(model_file=bytearray(json.dumps(document), "ascii"))
    margins = partial(_xgboost_margins, booster, rounds, np.nan)
    return replace(reading, scores=scoring(converted, margins))


def _xgboost_margins(booster: Any, rounds: int, missing: float, rows: np.ndarray) -> np.ndarray:
    return booster.inplace_predict(
        rows,
        iteration_range=(0, rounds),
        predict_type="margin",
        missing=missing,
        validate_features=False,
    )


def _xgboost_trees(document: Any, stops_early: bool) -> tuple[Reading, Converted, int]:
    """With the number of rounds that predict, which is 0 for all."""
    import treelite

    learner = document["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise UserError("This XGBoost model is linear, and has no trees. Give it as a function.")
    forest = booster.get("gbtree", booster)["model"]
    encoders = forest.pop("cats", {}).get("enc", [])  # which treelite refuses
    best = learner.get("attributes", {}).get("best_iteration")
    rounds = int(best) + 1 if best is not None and stops_early else 0
    notes = []
    if rounds:
        _keep_rounds(booster, forest, rounds)
    elif best is not None:
        notes.append(
            "The model was stopped early, and all its trees are audited, as a Booster predicts. If "
            "you predict with the best round's, give booster[: booster.best_iteration + 1]."
        )
    text = json.dumps(document)
    converted = convert(treelite.frontend.from_xgboost_json(text, allow_unknown_field=True))
    categories = {
        place: _xgboost_categories(encoders[place]) if encoders else []
        for place, kind in enumerate(learner.get("feature_types", ()))
        if kind == "c"
    }
    names = learner.get("feature_names") or None
    reading = Reading(
        ensemble=converted.ensemble,
        columns=columns_of(converted, names, categories, in_float64=False),
        library="XGBoost",
        absent_is_missing=True,
        notes=notes,
    )
    return reading, converted, rounds


def _keep_rounds(booster: Any, forest: Any, rounds: int) -> None:
    parameters = forest["gbtree_model_param"]
    if "iteration_indptr" in forest:
        del forest["iteration_indptr"][rounds + 1 :]
        count = forest["iteration_indptr"][-1]
    else:
        count = rounds * (max(forest["tree_info"]) + 1) * int(parameters["num_parallel_tree"])
    for by_tree in (forest["trees"], forest["tree_info"], booster.get("weight_drop", [])):
        del by_tree[count:]
    parameters["num_trees"] = str(len(forest["trees"]))


def _xgboost_categories(encoder: Any) -> list[Any]:
    """Empty for names beyond ASCII, which XGBoost stores cut short."""
    values = encoder["values"]
    if "offsets" not in encoder:
        return values
    if not all(0 <= value < 128 for value in values):
        return []
    return [bytes(values[start:stop]).decode() for start, stop in pairwise(encoder["offsets"])]


# LightGBM


def _from_lightgbm(model: Any) -> Reading:
    booster = getattr(model, "booster_", model)
    reading, converted = _lightgbm_trees(booster.model_to_string())
    margins = partial(_lightgbm_margins, booster)
    reading = replace(reading, scores=scoring(converted, margins))
    if booster is not model:
        return _asking_estimator(reading, model)
    return replace(reading, answers=lambda frame: predictions(margins(frame), "logits"))


def _from_lightgbm_file(text: str) -> Reading:
    # The trees' sizes in bytes no longer hold once an editor has changed the ends of lines.
    lines = (line.strip() for line in text.splitlines())
    text = "".join(f"{line}\n" for line in lines if not line.startswith("tree_sizes="))
    reading, converted = _lightgbm_trees(text)
    if not find_spec("lightgbm"):
        return _asking_treelite(reading, converted, LIGHTGBM_ZERO)
    import lightgbm

    margins = partial(_lightgbm_margins, lightgbm.Booster(model_str=text))
    return replace(reading, scores=scoring(converted, margins))


def _lightgbm_margins(booster: Any, rows: Any) -> np.ndarray:
    return booster.predict(rows, raw_score=True).reshape(len(rows), -1)


def _entries(text: str, key: str) -> list[list[str]]:
    """The words of each line `key=...`."""
    return [line.split() for line in re.findall(rf"^{key}=(.*)$", text, re.MULTILINE)]


def _lightgbm_trees(text: str) -> tuple[Reading, Converted]:
    import treelite

    _require_plain_lightgbm(text)
    with TemporaryDirectory() as folder:  # treelite takes text only from a file
        path = Path(folder, "model.txt")
        path.write_bytes(text.encode())
        ensemble, edges, scale, model = convert(treelite.frontend.load_lightgbm_model(path))
    if re.search(r"^average_output$", text, re.MULTILINE):  # a forest's raw scores are sums
        scale *= int(_entries(text, "num_tree_per_iteration")[0][0]) / len(ensemble.roots)
    edges = np.where(edges == -LIGHTGBM_ZERO, np.nextafter(edges, -np.inf), edges)
    converted = Converted(replace(ensemble, threshold=floor32(edges)), edges, scale, model)
    names = _entries(text, "feature_names")[0]
    are_made_up = names == [f"Column_{place}" for place in range(len(names))]
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
    categories = {int(place): () for place in declared[1].split(",")} if declared else {}
    lists = re.search(r"^pandas_categorical:(.*)$", text, re.MULTILINE)
    reading = Reading(
        ensemble=converted.ensemble,
        columns=columns_of(converted, None if are_made_up else names, categories, in_float64=True),
        library="LightGBM",
        category_lists=(lists and json.loads(lists[1])) or (),
    )
    return reading, converted


def _require_plain_lightgbm(text: str) -> None:
    """Refuse what treelite would misread, and the damage on which it would end the process."""
    if not re.search(r"^end of trees$", text, re.MULTILINE):
        raise ValueError("it ends before its last tree")
    for left, right in zip(
        _entries(text, "left_child"), _entries(text, "right_child"), strict=True
    ):
        splits = len(left)
        wanted = [*range(-splits - 1, 0), *range(1, splits)] if splits else []
        if sorted(map(int, left + right)) != wanted:
            raise ValueError("its nodes do not form trees")
    if ["1"] in _entries(text, "is_linear"):
        raise UserError("Leaves with linear models are not supported. Train without linear_tree.")
    kinds = {int(kind) for tree in _entries(text, "decision_type") for kind in tree}
    if any((kind >> 2) & 3 == ZERO_IS_MISSING for kind in kinds):
        raise UserError("zero_as_missing is not supported. Train on NaN in place of the zeros.")


# scikit-learn


def _from_scikit_learn(model: Any) -> Reading:
    import treelite.sklearn
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.utils import get_tags
    from sklearn.utils.validation import check_is_fitted

    check_is_fitted(model)
    categories: dict[int, list[Any]] = {}
    is_binned = hasattr(model, "is_categorical_")
    raw = getattr(model, "decision_function", model.predict_proba)
    plain = copy.copy(model)
    if hasattr(model, "tree_"):
        plain = RandomForestClassifier(1)
        vars(plain).update(vars(model), estimators_=[model])
    if is_binned and model.is_categorical_ is not None:
        plain._preprocessor = None  # treelite knows its encoder only for whole numbers
        encoded = model._preprocessor.named_transformers_["encoder"].categories_
        known = [values[~pd.isna(values)].tolist() for values in encoded]
        categories = dict(zip(np.flatnonzero(model.is_categorical_).tolist(), known, strict=True))
        raw = partial(_on_categories, model, categories)
    converted = convert(treelite.sklearn.import_model(plain))
    if categories:
        converted = _unknown_as_missing(converted, categories)
    names = getattr(model, "feature_names_in_", None)
    reading = Reading(
        ensemble=converted.ensemble,
        columns=columns_of(converted, names, categories, in_float64=is_binned),
        library="scikit-learn",
        scores=scoring(converted, raw),
        takes_missing=get_tags(model).input_tags.allow_nan,
    )
    return _asking_estimator(reading, model)


def _on_categories(model: Any, categories: dict[int, list[Any]], rows: np.ndarray) -> np.ndarray:
    frame = pd.DataFrame(rows.astype(np.float64))
    for place, values in categories.items():
        codes = rows[:, place]
        known = np.where((codes >= 0) & (codes < len(values)), codes, -1)
        frame[place] = pd.Categorical.from_codes(known.astype(np.int64), values)
    frame.columns = getattr(model, "feature_names_in_", frame.columns)
    return model.decision_function(frame)


def _unknown_as_missing(converted: Converted, categories: dict[int, list[Any]]) -> Converted:
    """The model's own order of columns, in which it does not put those of categories first.

    It takes an unknown category as missing, so each split is turned to send both to the right.
    """
    numbers = [place for place in range(converted.ensemble.width) if place not in categories]
    ensemble = converted.ensemble.with_columns(np.array([*categories, *numbers]))
    turned = (ensemble.category_set != NUMERIC) & ensemble.missing_left
    most = max(ensemble.sets.shape[1], *map(len, categories.values()))
    sets = np.pad(ensemble.sets, ((0, 0), (0, most - ensemble.sets.shape[1])))
    for node in np.flatnonzero(turned):
        sets[ensemble.category_set[node], : len(categories[ensemble.column[node]])] ^= True
    turned_ensemble = replace(
        ensemble,
        left=np.where(turned, ensemble.right, ensemble.left),
        right=np.where(turned, ensemble.left, ensemble.right),
        missing_left=ensemble.missing_left & ~turned,
        sets=sets,
    )
    return converted._replace(ensemble=turned_ensemble)
