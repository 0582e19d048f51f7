"""GLSL ES 1.00 holds integers as floats. One beyond 2^24 is computed on the host or refused, wherever it comes from."""

import re

import numpy as np
import onnx
import pytest

import glinfer
from glinfer import ir
from glinfer._cli import main
from glinfer.dtypes import INT64
from glinfer.errors import UnsupportedError
from support.models import assert_close, make_model, onnxruntime_run

i64 = np.int64
CONSTANTS = {
    "k": i64([100001, 100003]),
    "k32": np.int32([5001, 5003]),
    "floats": np.float32([3e7, -9e8]),
    "halves": i64([[2**23 + 1] * 3, [2**23 + 3] * 3]),
    "zero": i64(0),
    "one": i64(1),
    "axis": i64([1]),
    "prime": i64(1000000007),
    "million": i64(9000001),
    "greatest": i64([2**63 - 1]),
    "m": i64(1000),
}
FOLDED = [
    "a = Mul(k, k)",
    "b = Mul(k32, k32) a = Cast<to=7>(b)",
    "b = Cast<to=7>(floats) a = Add(b, one)",
    "a = ReduceSum<keepdims=0>(halves, axis)",
    "b = Mul(k, k) c = Neg(b) a = Transpose(c)",
    "a = Mul(million, million)",
]
LITERAL = "c = Greater(x, m) a = Where(c, prime, one)"
FROM_SIZES = [
    "r = Range(zero, n, one) a = Mul(r, prime) y = Mod(a, m)",
    "r = Range(zero, n, one) y = Mul(r, prime)",
    "r = Range(zero, n, one) a = Mul(r, prime) b = Add(a, one) y = Mod(b, x)",
    "a = Mul(n, prime) y = Mod(a, x)",
    "s = Shape(x) c = Concat<axis=0>(s, greatest) a = Gather(c, one) y = Mod(a, x)",
]
#: The large integers of these are made in the run, which fails if the device would have to hold one.
WATCHED = [
    f"{LITERAL} y = Mod(a, x)",
    "r = Range(zero, n, one) a = Mul(r, million) y = Mod(a, m)",
    "a = Mul(n, million) y = Mod(a, x)",
    "e = Mul(n, million) r = Range(one, e, million) y = Mod(r, x)",
]


def sized(body):
    return make_model(f"n = Size(x) {body}", {"x": ("int64", ["n"])}, CONSTANTS)


@pytest.mark.parametrize("body", FOLDED)
def test_folded_constants(fragment_backend, body):
    feeds = {"x": i64([1009, 7])}
    model = make_model(f"{body} y = Mod(a, x)", feeds, CONSTANTS)
    with glinfer.InferenceSession(model, fragment_backend) as session:
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))


@pytest.mark.parametrize("body", [*FOLDED, LITERAL])
def test_an_export_refuses_constants(body, tmp_path, capsys):
    onnx.save(make_model(f"{body} y = Mod(a, x)", {"x": i64([1009, 7])}, CONSTANTS), tmp_path / "model.onnx")
    assert main(["export", str(tmp_path / "model.onnx"), "--target", "webgl1", "-o", str(tmp_path / "site")]) == 1
    assert re.search(r"(Mod|Where).*exactly", capsys.readouterr().err)


def test_a_folded_constant_that_ends_small_stays_on_the_device(fragment_backend):
    feeds = {"x": i64([1009, 7])}
    model = make_model("a = Mul(k, k) b = Mod(a, m) c = Cast<to=7>(x) y = Add(b, c)", feeds, CONSTANTS)
    with glinfer.InferenceSession(model, fragment_backend, host_fallback=False) as session:
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))


@pytest.mark.parametrize("body", FROM_SIZES + WATCHED)
def test_sizes_that_become_symbols(fragment_backend, body):
    model = sized(body)
    with glinfer.InferenceSession(model, fragment_backend) as session:
        for n in (3, 4, 5):
            feeds = {"x": np.full(n, 1009, i64)}
            try:
                results = session.run(None, feeds)
            except UnsupportedError:
                assert body in WATCHED and fragment_backend in ("webgl1", "webgl")
            else:
                assert_close(results, onnxruntime_run(model, feeds))


def test_a_large_product_does_not_become_index_arithmetic():
    """Shaders watch a model's arithmetic, but not that of indices."""
    row = ir.as_expr(ir.variable("i", 100), INT64)
    assert "mul" not in [node.op for node in ir.walk(row * 1000 % 7)]
    assert "mul" in [node.op for node in ir.walk(row * 1000003 % 7)]
