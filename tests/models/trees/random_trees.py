"""Small random ensembles, with ties between thresholds, missing values and categories."""

import numpy as np

from vfl_repro.models.trees.ensemble import LEAF, NUMERIC, Ensemble

CODES = 4
THRESHOLDS = (-1.0, -0.25, 0.0, 0.5, 1.0)


def random_ensemble(seed, width=4, trees=5, depth=3, classes=2, categorical=()):
    """`categorical` are the columns that hold the codes 0 to 3."""
    generator = np.random.default_rng(seed)
    column = []
    children = []

    def grow(level):
        node = len(column)
        column.append(LEAF)
        children.append((node, node))
        if level < depth and generator.random() < 0.85:
            column[node] = generator.integers(width)
            children[node] = (grow(level + 1), grow(level + 1))
        return node

    roots = np.array([grow(0) for _ in range(trees)])
    columns = np.array(column)
    count = len(columns)
    is_category = np.isin(columns, categorical)
    left, right = np.array(children).T
    return Ensemble(
        roots=roots,
        column=columns,
        threshold=generator.choice(THRESHOLDS, count).astype(np.float32),
        left=left,
        right=right,
        missing_left=generator.random(count) < 0.5,
        category_set=np.where(is_category, is_category.cumsum() - 1, NUMERIC),
        sets=generator.random((is_category.sum(), CODES)) < 0.5,
        value=generator.normal(size=(count, classes)) * (columns == LEAF)[:, None],
        base=generator.normal(size=classes),
        width=width,
    )


def random_rows(seed, count, width=4, categorical=(), missing=0.1):
    generator = np.random.default_rng(seed)
    rows = generator.integers(-6, 7, (count, width)).astype(np.float32) / 4
    rows[:, list(categorical)] = generator.integers(CODES, size=(count, len(categorical)))
    rows[generator.random(rows.shape) < missing] = np.nan
    return rows
