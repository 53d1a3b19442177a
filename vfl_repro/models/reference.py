"""A logistic regression on all clients' features: the accuracy that a federation should reach."""

import warnings

import numpy as np
from scipy import sparse

from vfl_repro.data.types import Features, Split, VerticalData
from vfl_repro.support import cache
from vfl_repro.support.identity import code_identity

PENALTIES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)


def regression_accuracy(data: VerticalData) -> float:
    """Test accuracy, with the strength of the penalty chosen on the validation split."""
    splits = (data.train, data.validation, data.test)
    key = cache.digest([[s.features, s.labels] for s in splits], code_identity([__name__]))
    return float(cache.cached_arrays("regressions", key, lambda: _fit(data))["accuracy"])


def _fit(data: VerticalData) -> cache.Arrays:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    train, validation, test = (_joined(s) for s in (data.train, data.validation, data.test))
    model = LogisticRegression(max_iter=200, warm_start=True)
    scores: list[tuple[float, float]] = []
    for inverse_strength in PENALTIES:
        with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
            model.set_params(C=inverse_strength).fit(train, data.train.labels)
        scores.append(
            (model.score(validation, data.validation.labels), model.score(test, data.test.labels))
        )
    return {"accuracy": np.array(max(scores, key=lambda pair: pair[0])[1])}


def _joined(split: Split) -> Features:
    if sparse.issparse(split.features[0]):
        return sparse.hstack(split.features, format="csr")
    return np.hstack([share.reshape(len(split), -1) for share in split.features])
