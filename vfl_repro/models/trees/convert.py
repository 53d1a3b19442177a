"""From treelite's form of an ensemble to the plain one."""

from typing import Any, NamedTuple

import numpy as np

from vfl_repro.data import limits
from vfl_repro.errors import UserError
from vfl_repro.models.trees.ensemble import LEAF, NUMERIC, Ensemble

# treelite's numbers for kinds of node, and for the comparison `<`. Its other one is `<=`.
LEAF_NODE = 0
CATEGORICAL_NODE = 2
LESS = 2
# The steps after the sum of the leaves that leave the class with the highest sum on top.
OUTPUTS = {
    "sigmoid": "logits",
    "softmax": "logits",
    "multiclass_ova": "logits",
    "hinge": "logits",
    "identity_multiclass": "probabilities",
}
PRECISIONS = {"float32": 2.0**-24, "float64": 2.0**-50}  # with room for a library's own scaling
NODE_FIELDS = (
    "node_type",
    "cleft",
    "cright",
    "split_index",
    "default_left",
    "leaf_value",
    "threshold",
    "cmp",
    "category_list_right_child",
)


class Converted(NamedTuple):
    """treelite's `model` in the plain form.

    `edges` are the thresholds before rounding, and `scale` turns a raw score into a plain one.
    """

    ensemble: Ensemble
    edges: np.ndarray
    scale: float
    model: Any


def floor32(values: np.ndarray) -> np.ndarray:
    """The largest float32 that is at most each value."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
        return np.where(rounded > values, np.nextafter(rounded, -np.inf), rounded)


def convert(model: Any) -> Converted:
    header = model.get_header_accessor().get_field
    outputs = OUTPUTS.get(header("postprocessor"))
    if outputs is None or header("num_target")[0] != 1:
        raise UserError(
            "The trees are no classifier with one label for each row. Give one that was trained "
            "with an objective such as binary:logistic, multi:softprob, binary or multiclass."
        )
    trees = [model.get_tree_accessor(tree).get_field for tree in range(model.num_tree)]
    if not trees:
        raise UserError("The model has no trees. Give one that has been trained.")
    nodes = {name: np.concatenate([tree(name) for tree in trees]) for name in NODE_FIELDS}
    sizes = [len(tree("cleft")) for tree in trees]
    owner = np.repeat(np.arange(len(trees)), sizes)
    firsts = np.cumsum([0, *sizes[:-1]])
    is_leaf = nodes["node_type"] == LEAF_NODE
    left, right, missing_left = _children(nodes, firsts[owner], is_leaf)
    order = _parents_first(firsts, left, right, owner)
    place = np.zeros(len(owner), np.int64)
    place[order] = np.arange(len(order))

    scale = float(header("sigmoid_alpha")[0])
    value, base = _scores(header, trees, nodes["leaf_value"] * is_leaf, owner)
    is_category = nodes["node_type"] == CATEGORICAL_NODE
    edges = np.where(is_leaf | is_category, 0.0, nodes["threshold"].astype(np.float64))
    edges = np.where(nodes["cmp"] == LESS, np.nextafter(edges, -np.inf), edges)
    ensemble = Ensemble(
        roots=place[firsts],
        column=np.where(is_leaf, LEAF, nodes["split_index"])[order].astype(np.int64),
        threshold=floor32(edges[order]),
        left=place[left[order]],
        right=place[right[order]],
        missing_left=missing_left[order],
        category_set=np.where(is_category, is_category.cumsum() - 1, NUMERIC)[order],
        sets=_sets(trees),
        value=scale * value[order],
        base=scale * base,
        width=model.num_feature,
        outputs=outputs,
        precision=PRECISIONS[model.output_type],
        has_probabilities=header("postprocessor") != "hinge",
    )
    ensemble.require_whole()
    return Converted(ensemble, edges[order], scale, model)


def _children(
    nodes: dict[str, np.ndarray], first: np.ndarray, is_leaf: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Left, right and `missing_left`, turned so that a split's set of categories goes left."""
    turned = (nodes["node_type"] == CATEGORICAL_NODE) & (nodes["category_list_right_child"] > 0)
    pairs = np.stack([nodes["cleft"], nodes["cright"]]) + first
    left, right = np.where(is_leaf, np.arange(len(first)), np.where(turned, pairs[::-1], pairs))
    return left, right, (nodes["default_left"] > 0) ^ turned


def _parents_first(
    roots: np.ndarray, left: np.ndarray, right: np.ndarray, owner: np.ndarray
) -> np.ndarray:
    """The nodes that a root leads to, tree by tree. Pruning leaves others behind."""
    seen = np.zeros(len(owner), bool)
    levels = []
    nodes = roots
    while len(nodes):
        if nodes.min() < 0 or nodes.max() >= len(owner) or seen[nodes].any():
            raise UserError("The model is damaged: its nodes do not form trees. Save it again.")
        seen[nodes] = True
        levels.append(nodes)
        splits = nodes[left[nodes] != nodes]
        nodes = np.concatenate([left[splits], right[splits]])
    found = np.concatenate(levels)
    return found[np.argsort(owner[found], kind="stable")]


def _scores(
    header: Any, trees: list[Any], leaves: np.ndarray, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's value for each class, and the base."""
    columns = int(header("num_class")[0])
    limits.require_values(len(owner) * columns, "The ensemble", "Use fewer or smaller trees.")
    value = np.zeros((len(owner), columns))
    classes = header("class_id")
    if classes[0] < 0:  # each leaf scores every class
        is_leaf = np.concatenate([tree("node_type") == LEAF_NODE for tree in trees])
        value[is_leaf] = np.concatenate([_leaf_vectors(tree, columns) for tree in trees])
    else:
        value[np.arange(len(owner)), classes[owner]] = leaves
    if header("average_tree_output")[0]:
        value /= (classes == classes[0]).sum()
    base = header("base_scores")[:columns].astype(np.float64)
    if columns == 1:
        return np.pad(value, ((0, 0), (1, 0))), np.pad(base, (1, 0))
    return value, base


def _leaf_vectors(tree: Any, columns: int) -> np.ndarray:
    starts = tree("leaf_vector_begin")[tree("node_type") == LEAF_NODE].astype(np.int64)
    return tree("leaf_vector")[starts[:, None] + np.arange(columns)]


def _sets(trees: list[Any]) -> np.ndarray:
    lists = []
    for tree in trees:
        splits = tree("node_type") == CATEGORICAL_NODE
        if splits.any():
            codes = tree("category_list")
            starts = tree("category_list_begin")[splits]
            stops = tree("category_list_end")[splits]
            lists += [codes[start:stop] for start, stop in zip(starts, stops, strict=True)]
    width = 1 + max((int(codes.max(initial=0)) for codes in lists), default=0)
    limits.require_values(len(lists) * width, "The ensemble", "Number its categories from 0.")
    sets = np.zeros((len(lists), width), bool)
    for row, codes in zip(sets, lists, strict=True):
        row[codes] = True
    return sets
