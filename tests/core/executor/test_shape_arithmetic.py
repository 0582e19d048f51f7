"""The shape arithmetic that exporters write keeps sizes symbolic: a new length is right, and plans nothing."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, make_model, noise, onnxruntime_run

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "at0": [0],
    "at1": [1],
    "at2": [2],
    "minus": [-1],
    "end": [2**63 - 1],
    "start": [-(2**63)],
    "pads": [0, 3, 0, 0, 2, 0],
    "table": noise(512, 6),
    "f0": np.float32(0),
    "f1": np.float32(1),
    "f7": np.float32(7),
    "quarters": np.float32(0.75),
    "tenths": np.float32(0.7),
}
#: The length as a scalar n, a vector v and a float f.
LENGTH = "s = Shape(x) n = Gather(s, one) v = Unsqueeze(n, at0) f = Cast<to=1>(n) "
BODIES = {
    "reshape": "t = Concat<axis=0>(minus, v, at2) y = Reshape(x, t)",
    "flatten": "p = ReduceProd(s) y = Reshape(x, p) y2 = Flatten<axis=2>(x) y3 = Size(x)",
    "expand": """t = Concat<axis=0>(v, minus, minus, minus) r = Shape(t)
        o = ConstantOfShape<value=int64[1]{1}>(r) m = Mul(o, minus) e = Equal(t, m) w = Where(e, o, t)
        y = Expand(x, w)""",
    "positions": "r = Range(zero, n, one) e = Gather(table, r) y = Add(x, e) y2 = Slice(table, at0, v)",
    "float positions": "y = Range(f0, f, f1)",
    "causal mask": "t = Concat<axis=0>(v, v) o = ConstantOfShape<value=float[1]{1}>(t) y = Trilu(o, one)",
    "slices": """h = Div(v, at2) y = Slice(x, h, end, at1) y2 = Slice(x, minus, start, at1, minus)
        y3 = Slice(x, at1, minus, at1, at2) y4 = Gather<axis=1>(x, minus)""",
    "split": "y, y2 = Split<axis=1, num_outputs=2>(x)",
    "pad": 'y = Pad(x, pads) y2 = Pad<mode="reflect">(x, pads) y3 = Pad<mode="edge">(x, pads)',
    "tile": "t = Concat<axis=0>(v, at2, at1) y = Tile(x, t)",
    "reductions": "y = ReduceMean(x, at1) y2 = ArgMax<axis=1>(x) y3 = LogSoftmax<axis=1>(x) y4 = CumSum(x, one)",
    "scaled": "g = Mul(f, quarters) h = Floor(g) i = Cast<to=7>(h) y = Range(zero, i, one)",
    "divided": "g = Div(f, f7) h = Ceil(g) i = Cast<to=7>(h) y = Range(zero, i, one)",
    "truncated": "d = Sub(f, quarters) g = Div(d, f7) i = Cast<to=7>(g) y = Range(zero, i, one)",
}


def plans_made(body, lengths):
    """How many plans there are after each length, whose results must be right."""
    model = make_model(LENGTH + body, {"x": ("float32", [2, "length", 6])}, CONSTANTS)
    counts = []
    with glinfer.InferenceSession(model, backend="numpy", host_fallback=False) as session:
        for length in lengths:
            feeds = {"x": noise(2, length, 6)}
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
            counts.append(session._context.plans_made)
    return counts


@pytest.mark.parametrize("name", BODIES)
def test_new_lengths_plan_nothing(name):
    counts = plans_made(BODIES[name], (40, 41, 42, 27, 56, 99))
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("scaled", ["g = Mul(f, tenths)", "d = Div(f, f7) g = Mul(d, f7)"])
def test_sizes_through_inexact_floats_round_as_floats_do(scaled):
    plans_made(scaled + " i = Cast<to=7>(g) y = Range(zero, i, one)", range(10, 70))
