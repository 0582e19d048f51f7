"""What the classifiers and the regressors of ai.onnx.ml share."""

import statistics
from collections.abc import Sequence

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array
from glinfer.errors import ModelError

#: The values of `post_transform`, in the order of their numbers.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEARLY_ZERO = 1e-7


def labels_of(integers: Sequence[int], strings: Sequence[str]) -> Array:
    return np.array(strings, dtypes.STRING) if strings else np.array(integers, dtypes.INT64)


def transformed(scores: Array, transform: str) -> Array:
    """Scores [examples, classes] after a `post_transform`."""
    if transform not in TRANSFORMS:
        raise ModelError(f"there is no post_transform {transform!r}")
    if transform == "LOGISTIC":
        scores = 1 / (1 + np.exp(-scores))
    elif transform == "PROBIT":
        scores = np.vectorize(_probit, [float])(scores)
    elif transform != "NONE":
        weights = np.exp(scores - scores.max(1, keepdims=True))
        if transform == "SOFTMAX_ZERO":
            weights[np.abs(scores) <= _NEARLY_ZERO] = 0
        scores = weights / weights.sum(1, keepdims=True)
    return scores


def _probit(chance: float) -> float:
    if 0 < chance < 1:
        return statistics.NormalDist().inv_cdf(chance)
    return {0.0: -np.inf, 1.0: np.inf}.get(chance, np.nan)
