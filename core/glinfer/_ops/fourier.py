"""DFT and STFT. A signal here is [..., length, 1] if it is real, and [..., length, 2] if it is complex.

Short transforms are matrix products. Long ones split into short ones, so their cost is not quadratic.
"""

import math
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.dtypes import Array
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()

_LONGEST_PRODUCT = 512
_FORWARD, _INVERSE = -1, 1


def _roots(exponents: Array, order: int) -> Array:
    """exp(2 pi i * exponents / order). Whole quarter turns are taken out in integers, so those are exact."""
    quarters, rest = np.divmod(4 * (exponents % order), order)
    roots: Array = np.exp(0.5j * np.pi * rest / order) * np.array([1, 1j, -1, -1j])[quarters]
    return roots


def _complex_constant(values: Array, like: Tensor) -> Tensor:
    return T.constant(np.stack([values.real, values.imag], axis=-1).astype(dtypes.compute_type(like.dtype)))


def _times(x: Tensor, factors: Array) -> Tensor:
    """The product of a signal with complex numbers, which broadcast along its leading axes."""
    table = _complex_constant(factors, x)

    def element(*index: Expr) -> Any:
        *i, part = index
        at = i[len(i) - factors.ndim :]
        value = x[(*i, 0)] * table[(*at, part)]
        if x.shape[-1] == 1:
            return value
        crossed = x[(*i, 1)] * table[(*at, 1 - part)]
        return T.where(part == 0, value - crossed, value + crossed)

    return T.map((*x.shape[:-1], 2), element)


def _fitted(x: Tensor, length: Size) -> Tensor:
    """A signal cut short, or padded with zeros."""
    return T.map(T.replaced(x.shape, -2, length), lambda *i: T.load_or(x, i, 0), x.dtype)


def _transform(x: Tensor, sign: int, wanted: Size | None = None) -> Tensor:
    """The first `wanted` frequencies of the transform of x, unscaled."""
    length = int(x.shape[-2])
    wanted = length if wanted is None else int(wanted)
    if length <= _LONGEST_PRODUCT:
        return _by_product(x, length, sign, wanted)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    spectrum = _by_chirp(x, length, sign) if factor == 1 else _by_factors(x, factor, length // factor, sign)
    return _fitted(spectrum, wanted)


def _by_product(x: Tensor, length: int, sign: int, wanted: int) -> Tensor:
    parts, batch = int(x.shape[-1]), x.shape[:-2]
    roots = _roots(sign * np.outer(np.arange(length), np.arange(wanted)), length)
    matrix = _complex_constant(np.stack([roots, 1j * roots][:parts], axis=1), x)
    product = T.matmul(T.reshape(x, (*batch, length * parts)), T.reshape(matrix, (length * parts, wanted * 2)))
    return T.reshape(product, (*batch, wanted, 2))


def _by_factors(x: Tensor, rows: int, columns: int, sign: int) -> Tensor:
    """One step of Cooley and Tukey's algorithm: transform the columns, twiddle, and transform the rows."""
    batch = x.shape[:-2]
    down = _transform(T.move_axis(T.reshape(x, (*batch, rows, columns, x.shape[-1])), -3, -2), sign)
    twiddled = _times(down, _roots(sign * np.outer(np.arange(columns), np.arange(rows)), rows * columns))
    across = _transform(T.move_axis(twiddled, -3, -2), sign)
    return T.reshape(T.move_axis(across, -3, -2), (*batch, rows * columns, 2))


def _by_chirp(x: Tensor, length: int, sign: int) -> Tensor:
    """Bluestein's algorithm for a prime length: a circular convolution whose length is a power of two."""
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(sign * np.arange(length, dtype=np.int64) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(_fitted(_times(x, chirp), padded), _FORWARD)
    return _times(_transform(_times(spectrum, np.fft.fft(kernel) / padded), _INVERSE, length), chirp)


def _mirrored(half: Tensor, length: Size) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""

    def element(*index: Expr) -> Any:
        *batch, frequency, part = index
        reflected = 2 * frequency > length
        value = T.load_or(half, (*batch, T.where(reflected, length - frequency, frequency), part), 0)
        return T.where(reflected & (part == 1), -value, value)

    return T.map((*half.shape[:-2], length, 2), element)


def _check_signal(x: Tensor) -> None:
    if x.ndim < 2 or not 1 <= x.shape[-1] <= 2:
        raise ModelError(f"a signal's last axis must have 1 or 2 elements, but its shape is {list(x.shape)}")


@OPERATORS.op("DFT", since=17)
def dft_17(x: Tensor, length: T.Int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@OPERATORS.op("DFT", since=20)
def dft(x: Tensor, length: T.Int | None = None, axis: T.Int = -2, *, inverse: int = 0, onesided: int = 0) -> Tensor:
    _check_signal(x)
    axis = T.axis_of(axis, x.ndim)
    if axis == x.ndim - 1:
        raise ModelError("the last axis holds the real and imaginary parts, and cannot be transformed")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    if length < 1:
        raise ModelError(f"a transform cannot have the length {length}")
    x = T.move_axis(x, axis, -2)
    if not inverse:
        y = _transform(_fitted(x, length), _FORWARD, length // 2 + 1 if onesided else length)
    elif onesided:
        y = T.narrow(_transform(_mirrored(x, length), _INVERSE), -1, 0, 1) / length
    else:
        y = _transform(_fitted(x, length), _INVERSE) / length
    return T.move_axis(y, -2, axis)


@OPERATORS.op("STFT", since=17)
def stft(
    signal: Tensor, step: T.Int, window: Tensor | None = None, length: T.Int | None = None, *, onesided: int = 1
) -> Tensor:
    if signal.ndim == 2:  # PyTorch leaves out the last axis of a real signal
        signal = T.reshape(signal, (*signal.shape, 1))
    _check_signal(signal)
    if length is None:
        length = signal.shape[-2] if window is None else window.size
    if window is not None and window.shape != (length,):
        raise ModelError(f"a window of the shape {list(window.shape)} does not fit frames of {length}")
    if step < 1 or not 1 <= length <= signal.shape[-2]:
        raise ModelError(f"cannot cut {list(signal.shape)} into frames of {length} that are {step} apart")

    def sample(batch: Expr, frame: Expr, time: Expr, part: Expr) -> Expr:
        value = signal[batch, frame * step + time, part]
        return value if window is None else value * window[time]

    frames = T.map((signal.shape[0], (signal.shape[1] - length) // step + 1, length, signal.shape[2]), sample)
    return _transform(frames, _FORWARD, length // 2 + 1 if onesided else length)
