"""The tables that spectrograms are made with: windows and mel filters."""

import math
from collections.abc import Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()


def _cosine_window(size: Size, factors: Sequence[float], *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    """sum(factors[k] * cos(2 pi k n / period))"""
    dtype = dtypes.from_onnx(output_datatype)
    precision = dtypes.FLOAT64 if dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    period = max(size if periodic else size - 1, 1)

    def element(n: Expr) -> Any:
        angles = (T.cast(k * n % period, precision) / period * math.tau for k in range(len(factors)))
        return sum(factor * T.cos(angle) for factor, angle in zip(factors, angles, strict=True))

    window: Tensor = T.cast(T.map([size], element), dtype)
    return window


@OPERATORS.op("HannWindow", since=17)
def hann_window(size: T.Int, **attributes: int) -> Tensor:
    return _cosine_window(size, (0.5, -0.5), **attributes)


@OPERATORS.op("HammingWindow", since=17)
def hamming_window_17(size: T.Int, **attributes: int) -> Tensor:
    return _cosine_window(size, (25 / 46, -21 / 46), **attributes)


@OPERATORS.op("HammingWindow", since=29)
def hamming_window(size: T.Int, *, alpha: float = 0.54, beta: float = 0.46, **attributes: int) -> Tensor:
    return _cosine_window(size, (alpha, -beta), **attributes)


@OPERATORS.op("BlackmanWindow", since=17)
def blackman_window(size: T.Int, **attributes: int) -> Tensor:
    return _cosine_window(size, (0.42, -0.5, 0.08), **attributes)


@OPERATORS.op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: T.Int, dft_length: T.Int, sample_rate: T.Int, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    """The bands' edges are rounded down to bins, which only float64 does reliably."""
    low, high = (T.log1p(T.cast(T.reshape(hertz, ()), dtypes.FLOAT64) / 700) for hertz in (lowest, highest))

    def edge(n: Expr) -> Any:
        hertz = 700 * T.expm1(low[()] + n * (high[()] - low[()]) / (bands + 2))
        return T.floor(hertz * (dft_length + 1) / sample_rate)

    edges = T.map([bands + 2], edge)

    def weight(frequency: Expr, band: Expr) -> Any:
        left, peak, right = (edges[band + n] for n in range(3))
        slope = T.where(frequency < peak, (frequency - left) / (peak - left), (right - frequency) / (right - peak))
        return T.where(frequency == peak, 1, T.maximum(slope, 0))

    matrix: Tensor = T.cast(T.map((dft_length // 2 + 1, bands), weight), dtypes.from_onnx(output_datatype))
    return matrix
