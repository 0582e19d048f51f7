"""Dropout with a seed. It keeps NumPy's stream, which ONNX's tests expect."""

import numpy as np

from glinfer import dtypes
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.dtypes import Array
from glinfer.errors import InputError

OPERATORS = Table()


def _generator(info: NodeInfo, seed: float | None) -> np.random.RandomState:
    # RandomState, unlike Generator, promises the same stream in every version of NumPy.
    if "generator" not in info.state:
        if seed is None and (seeds := info.options.get("seeds")):
            seed = seeds.getrandbits(32)
        info.state["generator"] = np.random.RandomState(None if seed is None else int(seed) % 2**32)
    generator: np.random.RandomState = info.state["generator"]
    return generator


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
