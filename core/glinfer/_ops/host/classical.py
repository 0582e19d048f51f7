"""Linear models, support vector machines and scalers."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from glinfer import dtypes
from glinfer._ops.host.scores import labels_of, transformed
from glinfer._ops.table import Table
from glinfer.dtypes import Array
from glinfer.errors import ModelError

OPERATORS = Table("ai.onnx.ml")

_LEAST_CHANCE = 1e-7
_COUPLING_ROUNDS = 100
_COUPLING_TOLERANCE = 0.005


@OPERATORS.op("Scaler", kind="host")
def scaler(x: Array, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Array:
    """classical machine learning runs in NumPy"""
    wide = x if x.dtype == dtypes.FLOAT64 else x.astype(dtypes.FLOAT32)
    return np.asarray((wide - np.array(offset, wide.dtype)) * np.array(scale, wide.dtype), dtypes.FLOAT32)


@OPERATORS.op("Normalizer", kind="host")
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    """classical machine learning runs in NumPy"""
    if norm not in ("MAX", "L1", "L2"):
        raise ModelError(f"there is no norm {norm!r}")
    x = x.astype(dtypes.FLOAT64)
    size = x.max(-1, keepdims=True) if norm == "MAX" else np.linalg.norm(x, int(norm[1]), -1, keepdims=True)
    return np.asarray(x / np.where(size == 0, 1, size), dtypes.FLOAT32)


@OPERATORS.op("FeatureVectorizer", kind="host")
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """classical machine learning runs in NumPy"""
    parts = []
    for x, width in zip(map(np.atleast_2d, inputs), inputdimensions, strict=True):
        rows = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width].astype(dtypes.FLOAT32)
        parts.append(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return np.concatenate(parts, 1)


@OPERATORS.op("LinearRegressor", kind="host")
def linear_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Array:
    """classical machine learning runs in NumPy"""
    scores = _kernel(x, coefficients, "LINEAR", ()) + intercepts
    if scores.shape[1] != targets:
        raise ModelError(f"{len(coefficients)} coefficients do not take {list(x.shape)} to {targets} targets")
    return transformed(scores, post_transform).astype(dtypes.FLOAT32)


@OPERATORS.op("LinearClassifier", kind="host")
def linear_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    """classical machine learning runs in NumPy"""
    scores = _kernel(x, coefficients, "LINEAR", ()) + intercepts
    winners = scores.argmax(1)
    if scores.shape[1] == 1:  # two classes share one score
        winners = (scores[:, 0] > 0).astype(np.intp)
        scores = np.concatenate([1 - scores if post_transform == "NONE" else -scores, scores], 1)
    labels = labels_of(classlabels_ints, classlabels_strings)
    return labels[winners], transformed(scores, post_transform).astype(dtypes.FLOAT32)


def _kernel(x: Array, vectors: Sequence[float], kind: str, parameters: Sequence[float]) -> Array:
    """[examples, vectors]."""
    x = np.atleast_2d(x).astype(dtypes.FLOAT64)
    others = np.reshape(vectors, (-1, x.shape[1]))
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    result: Array = x @ others.T
    if kind == "RBF":
        result = np.exp(-gamma * np.maximum(np.square(x).sum(1)[:, None] + np.square(others).sum(1) - 2 * result, 0))
    elif kind == "POLY":
        result = (gamma * result + offset) ** degree
    elif kind == "SIGMOID":
        result = np.tanh(gamma * result + offset)
    elif kind != "LINEAR":
        raise ModelError(f"there is no kernel_type {kind!r}")
    return result


@OPERATORS.op("SVMRegressor", kind="host")
def svm_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Array:
    """classical machine learning runs in NumPy"""
    if n_supports:
        scores = _kernel(x, support_vectors, kernel_type, kernel_params) @ np.reshape(coefficients, (-1, 1)) + rho[0]
    else:
        scores = _kernel(x, coefficients, "LINEAR", ()) + rho[0]
    return transformed(np.where(scores > 0, 1.0, -1.0) if one_class else scores, post_transform).astype(dtypes.FLOAT32)


@OPERATORS.op("SVMClassifier", kind="host")
def svm_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    """classical machine learning runs in NumPy"""
    labels = labels_of(classlabels_ints, classlabels_strings)
    if not any(vectors_per_class):
        votes = scores = _kernel(x, coefficients, "LINEAR", ()) + rho[0]
    else:
        similarity = _kernel(x, support_vectors, kernel_type, kernel_params)
        weights = np.reshape(coefficients, (len(labels) - 1, -1))
        own = [slice(*span) for span in itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))]
        first, second = np.triu_indices(len(labels), 1)
        duels = [
            similarity[:, own[i]] @ weights[j - 1, own[i]] + similarity[:, own[j]] @ weights[i, own[j]]
            for i, j in zip(first, second, strict=True)
        ]
        scores = np.stack(duels, 1) + rho
        votes = (np.where(scores > 0, first, second)[..., None] == np.arange(len(labels))).sum(1)
        if prob_a:
            scores = _coupled(1 / (1 + np.exp(scores * prob_a + prob_b)), len(labels))
        elif len(labels) == 2:
            scores = np.concatenate([-scores, scores], 1)
    return labels[votes.argmax(1)], transformed(scores, post_transform).astype(dtypes.FLOAT32)


def _coupled(duels: Array, classes: int) -> Array:
    """Each class's chance, from the chance that it beats each other one (Wu, Lin and Weng's second method)."""
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(duels), classes, classes))
    beats[:, first, second] = np.clip(duels, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    beats[:, second, first] = 1 - beats[:, first, second]
    form = np.eye(classes) * np.square(beats).sum(1, keepdims=True) - beats * beats.transpose(0, 2, 1)
    chances = np.full((len(duels), classes), 1 / classes)

    def residuals() -> Array:
        gradient: Array = np.einsum("nij,nj->ni", form, chances)
        return gradient - np.einsum("ni,ni->n", gradient, chances)[:, None]  # type: ignore[no-any-return]

    # Training libraries stop at this tolerance too, and their results are the ones to agree with.
    for _ in range(_COUPLING_ROUNDS):
        unsettled = np.abs(residuals()).max(1) >= _COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for n in range(classes):
            chances[:, n] -= unsettled * residuals()[:, n] / form[:, n, n]
            chances /= chances.sum(1, keepdims=True)
    return chances
