"""Random operators. A node with a seed gives the same series of results in every session."""

import math
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np

from glinfer import dtypes
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.dtypes import Array
from glinfer.errors import InputError, ModelError

OPERATORS = Table()

#: An input of which only the shape and the type are used, so that it is not read back.
_Outline: TypeAlias = Annotated[Array, "outline"]
_MAX_DRAWS = 2**28


def _checked(shape: Sequence[int]) -> Sequence[int]:
    if math.prod(shape) > _MAX_DRAWS:
        raise ModelError(f"a tensor of shape {list(shape)} is too large: the limit is {_MAX_DRAWS:,} random numbers")
    return shape


def _generator(info: NodeInfo, seed: float | None) -> np.random.RandomState:
    # RandomState, unlike Generator, promises the same stream in every version of NumPy.
    if "generator" not in info.state:
        if seed is None and (seeds := info.options.get("seeds")):
            seed = seeds.getrandbits(32)
        info.state["generator"] = np.random.RandomState(None if seed is None else int(seed) % 2**32)
    generator: np.random.RandomState = info.state["generator"]
    return generator


@OPERATORS.op("RandomNormal", kind="host", random=True)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    info: NodeInfo,
) -> Array:
    """random numbers are drawn on the host"""
    return np.asarray(_generator(info, seed).normal(mean, scale, _checked(shape))).astype(dtypes.from_onnx(dtype))


@OPERATORS.op("RandomUniform", kind="host", random=True)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    info: NodeInfo,
) -> Array:
    """random numbers are drawn on the host"""
    values = np.asarray(_generator(info, seed).uniform(low, high, _checked(shape))).astype(dtypes.from_onnx(dtype))
    values[values >= high] = low  # rounding to a narrow type can reach the open end
    return values


@OPERATORS.op("RandomNormalLike", kind="host", random=True)
def random_normal_like(like: _Outline, *, dtype: int | None = None, info: NodeInfo, **attributes: float) -> Array:
    """random numbers are drawn on the host"""
    return random_normal(shape=like.shape, dtype=dtype or dtypes.to_onnx(like.dtype), info=info, **attributes)


@OPERATORS.op("RandomUniformLike", kind="host", random=True)
def random_uniform_like(like: _Outline, *, dtype: int | None = None, info: NodeInfo, **attributes: float) -> Array:
    """random numbers are drawn on the host"""
    return random_uniform(shape=like.shape, dtype=dtype or dtypes.to_onnx(like.dtype), info=info, **attributes)


@OPERATORS.op("Bernoulli", since=15, kind="host", random=True)
def bernoulli(chance: Array, *, dtype: int | None = None, seed: float | None = None, info: NodeInfo) -> Array:
    """random numbers are drawn on the host"""
    drawn = _generator(info, seed).random_sample(chance.shape) < chance.astype(dtypes.FLOAT64)
    return np.asarray(drawn).astype(dtypes.from_onnx(dtype) if dtype else chance.dtype)


@OPERATORS.op("Multinomial", since=7, kind="host", random=True)
def multinomial(
    logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, info: NodeInfo
) -> Array:
    """random numbers are drawn on the host"""
    if logits.ndim != 2:
        raise ModelError(f"it takes [batch, classes], not {list(logits.shape)}")
    wide = logits.astype(dtypes.FLOAT64)
    totals = np.exp(wide - wide.max(1, keepdims=True)).cumsum(1)
    if np.isnan(totals).any():
        raise InputError("a row of its log-probabilities has a NaN, a positive infinity, or no finite value")
    draws = _generator(info, seed).random_sample((len(logits), sample_size)) * totals[:, -1:]
    classes = [np.searchsorted(total, drawn, side="right") for total, drawn in zip(totals, draws, strict=True)]
    return np.array(classes, dtypes.from_onnx(dtype)).reshape(draws.shape)


@OPERATORS.op("Dropout", since=12, kind="host", random=True)
def dropout(
    x: Array, ratio: Array | None = None, training: Array | None = None, *, seed: int | None = None, info: NodeInfo
) -> tuple[Array, Array]:
    """random numbers are drawn on the host"""
    if training is None or not training.item():
        return x, np.ones(x.shape, bool)
    share = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= share < 1:
        raise InputError(f"the ratio must be at least 0 and less than 1, not {share}")
    kept = np.asarray(_generator(info, seed).random_sample(x.shape) >= share)
    return np.asarray(x.astype(dtypes.compute_type(x.dtype)) * kept / (1 - share)).astype(x.dtype), kept
