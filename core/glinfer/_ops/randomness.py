"""Random operators, on a counter-based generator: Threefry-2x32. An element's bits depend only on its position.

A node with a seed gives the same series of results in every session. One without gets fresh entropy in each run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError
from glinfer.ir import const, flatten
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()

_MAX_DRAWS = 2**28
_ROUNDS, _ROTATIONS, _PARITY = 20, (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA


def threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Any, Any]:
    """Two random words, from a key and a counter of two each."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(1, _ROUNDS + 1):
        turn = _ROTATIONS[(number - 1) % 8]
        a = a + b
        b = (b << turn | b >> 32 - turn) ^ a
        if number % 4 == 0:
            a, b = a + keys[number // 4 % 3], b + keys[(number // 4 + 1) % 3] + number // 4
    return a, b


def _drawn(
    info: NodeInfo, seed: float | None, shape: Sequence[Size], element: Callable[..., Any], dtype: dtypes.DType
) -> Tensor:
    """A tensor of `element(index, u, v)`, where u and v are uniform in [0, 1)."""
    if T.product(shape) > _MAX_DRAWS:
        raise ModelError(f"a tensor of shape {list(shape)} is too large: the limit is {_MAX_DRAWS:,} random numbers")
    assert info._draw is not None  # every lowering is given one
    counters, stream = info._draw()
    own = (
        [counters[0], counters[1]]
        if seed is None
        else [const(n % 2**32, dtypes.UINT32) for n in (int(seed), int(seed % 1 * 2**32))]
    )
    words = threefry(own, (counters[2], counters[3]))
    key = T.stored(T.map([2], lambda n: T.where(n == 0, *words), dtypes.UINT32))

    def value(*index: Expr) -> Any:
        bits = threefry((key[0], key[1]), (T.cast(flatten(index, shape), dtypes.UINT32), const(stream, dtypes.UINT32)))
        return element(index, *(T.cast(T.cast(word >> 8, dtypes.INT32), dtypes.FLOAT32) * 2.0**-24 for word in bits))

    return T.stored(T.map(shape, value, dtype))


@OPERATORS.op("RandomNormal", random=True)
def random_normal(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    info: NodeInfo,
) -> Tensor:
    def element(_: object, u: Expr, v: Expr) -> Any:  # Box and Muller's transform
        return T.cast(T.sqrt(-2.0 * T.log(1.0 - u)) * T.cos(2 * math.pi * v) * scale + mean, kind)

    kind = dtypes.from_onnx(dtype)
    return _drawn(info, seed, shape, element, kind)


@OPERATORS.op("RandomUniform", random=True)
def random_uniform(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    info: NodeInfo,
) -> Tensor:
    def element(_: object, u: Expr, __: Expr) -> Any:
        value = T.cast(u * (high - low) + low, kind)
        return T.where(value < high, value, T.cast(low, kind))  # rounding can reach the open end

    kind = dtypes.from_onnx(dtype)
    return _drawn(info, seed, shape, element, kind)


@OPERATORS.op("RandomNormalLike", random=True)
def random_normal_like(like: Tensor, *, dtype: int | None = None, info: NodeInfo, **attributes: float) -> Any:
    return random_normal(shape=like.shape, dtype=dtype or dtypes.to_onnx(like.dtype), info=info, **attributes)


@OPERATORS.op("RandomUniformLike", random=True)
def random_uniform_like(like: Tensor, *, dtype: int | None = None, info: NodeInfo, **attributes: float) -> Any:
    return random_uniform(shape=like.shape, dtype=dtype or dtypes.to_onnx(like.dtype), info=info, **attributes)


@OPERATORS.op("Bernoulli", since=15, random=True)
def bernoulli(chance: Tensor, *, dtype: int | None = None, seed: float | None = None, info: NodeInfo) -> Tensor:
    kind = dtypes.from_onnx(dtype) if dtype else chance.dtype
    return _drawn(info, seed, chance.shape, lambda i, u, _: T.cast(u, chance[i].dtype) < chance[i], kind)


@OPERATORS.op("Multinomial", since=7, random=True)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, info: NodeInfo
) -> Tensor:
    """A row with a NaN, a positive infinity or no finite value gives the class -1, which fails the run."""
    if logits.ndim != 2:
        raise ModelError(f"it takes [batch, classes], not {list(logits.shape)}")
    rows, classes = logits.shape
    weights = T.stored(T.exp(logits - T.reduce_axes("max", logits, [1], keepdims=True)))
    totals = T.stored(T.scan("add", weights))
    marks = _drawn(info, seed, (rows, sample_size), lambda _, u, __: u, dtypes.FLOAT32)

    def candidate(i: Sequence[Expr], inner: Sequence[Expr]) -> Any:
        """The last possible class that starts at or before the mark."""
        start, whole = T.load_or(totals, (i[0], inner[0] - 1), 0.0), totals[i[0], classes - 1]
        return T.where((start <= T.cast(marks[i], whole.dtype) * whole) & (weights[i[0], inner[0]] > 0.0), inner[0], -1)

    chosen = T.reduce("max", marks.shape, [classes], candidate)
    result: Tensor = T.cast(T.positions(chosen, classes, from_end=False), dtypes.from_onnx(dtype))
    return result


def dropped_out(x: Tensor, share: float, info: NodeInfo) -> tuple[Any, Tensor]:
    """Dropout in training, with no seed."""
    kept = _drawn(info, None, x.shape, lambda _, u, __: u >= share, dtypes.BOOL)
    return T.elementwise(lambda value, keeps: value * T.cast(keeps, value.dtype) / (1 - share), x, kept), kept
