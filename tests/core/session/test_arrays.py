"""Feeds as people have them, and who owns the results."""

import array
import itertools
import pickle

import numpy as np
import onnx
import pytest

import glinfer
from glinfer.errors import InputError
from support.models import make_model, noise

X = noise(2, 3)


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDLPack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


class OnAnotherGpu:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("use Tensor.cpu() first")


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def identity(dtype, dims):
    return glinfer.InferenceSession(make_model("y = Identity(x)", {"x": (dtype, dims)}), "numpy")


def test_every_form_of_an_array_gives_the_clean_result(backend):
    forms = {
        "strided": np.repeat(X, 2, axis=1)[:, ::2],
        "reversed": X[::-1].copy()[::-1],
        "fortran": np.asfortranarray(X),
        "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
        "swapped": X.astype(X.dtype.newbyteorder()),
        "unaligned": unaligned(X),
        "masked": np.ma.masked_array(X),
        "lists": X.tolist(),
        "rows": tuple(X),
        "memoryview": memoryview(X),
        "__array__": WithArray(),
        "dlpack": WithDLPack(),
    }
    scalars = itertools.cycle([np.array(2, np.float32), np.float32(2), 2.0, 2, np.array(2, ">f4")])
    model = make_model("y = Mul(x, s)", {"x": X, "s": ("float32", [])})
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        (clean,) = session.run(None, {"x": X, "s": np.float32(2)})
        np.testing.assert_allclose(clean, 2 * X, rtol=1e-6, strict=True)
        for (name, form), scalar in zip(forms.items(), scalars, strict=False):
            np.testing.assert_array_equal(session.run(None, {"x": form, "s": scalar})[0], clean, name, strict=True)
        (repeated,) = session.run(None, {"x": np.broadcast_to(X[0], (2, 3)), "s": 2})
        np.testing.assert_array_equal(repeated, clean[[0, 0]])


@pytest.mark.parametrize(
    ("dtype", "given", "want"),
    [
        ("int32", [1, 2.0], [1, 2]),
        ("int64", range(2), [0, 1]),
        ("uint64", [1, 2**64 - 1], [1, 2**64 - 1]),
        ("bool", [True, 0], [True, False]),
        ("int64", [], []),
        ("int16", array.array("h", [4, 5]), [4, 5]),
        ("object", np.array(["é", "b"]), ["é", "b"]),
        ("object", ["é".encode(), "b"], ["é", "b"]),
    ],
)
def test_python_values_take_the_declared_type(dtype, given, want):
    np.testing.assert_array_equal(identity(dtype, ["n"]).run(None, {"x": given})[0], np.array(want, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("int32", [1.5]),
        ("int32", [float("nan")]),
        ("uint8", [256]),
        ("int64", [2**70]),
        ("bool", [2]),
        ("float16", [1e9]),
        ("float32", ["1"]),
        ("float32", [1j]),
        ("object", [1]),
    ],
)
def test_python_values_are_never_changed_to_fit(dtype, given):
    with pytest.raises(InputError, match="'x'"):
        identity(dtype, ["n"]).run(None, {"x": given})


IMAGE = noise(1, 3, 4, 5)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"pixels": IMAGE}, "no input 'pixels': its inputs are 'x'"),
        ({}, "lacks the input 'x'"),
        ([IMAGE], "must be a dict"),
        ({"x": IMAGE.astype(np.float64)}, "'x' must be float32, not float64"),
        ({"x": IMAGE.transpose(0, 2, 3, 1)}, r"'x' must have the shape \[batch, 3, 4, 5\].*NHWC where NCHW"),
        ({"x": IMAGE[0]}, "'x'.*rank must be 4, not 3, so add a batch axis"),
        ({"x": IMAGE[:, :, :2]}, "'x'.*axis 2 must have the size 4"),
        ({"x": [[1], [2, 3]]}, "'x' cannot be read as an array"),
        ({"x": OnAnotherGpu()}, r"'x'.*Tensor.cpu\(\)"),
        ({"x": np.ma.masked_less(IMAGE, 0)}, "'x'.*masked"),
        ({"x": None}, "'x' is NoneType"),
    ],
)
def test_a_wrong_feed_is_named_and_the_session_goes_on(feed, message):
    session = identity("float32", ["batch", 3, 4, 5])
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            session.run(None, feed)
        np.testing.assert_array_equal(session.run(None, {"x": IMAGE})[0], IMAGE)


def test_inputs_that_disagree_on_a_size_are_named():
    dims = ("float32", ["batch", "length"])
    session = glinfer.InferenceSession(make_model("y = Mul(x, mask)", {"x": dims, "mask": dims}), "numpy")
    with pytest.raises(InputError, match="'length' is 3 in the input 'x', but 2 in 'mask', and Mul"):
        session.run(None, {"x": X, "mask": X[:, :2]})
    np.testing.assert_array_equal(session.run(None, {"x": X, "mask": X[:1]})[0], X * X[:1])


def test_sequences_and_optionals():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (seq(float[2]) s, optional(float[2]) o) => (seq(float[2]) same, bool has) {
            same = Identity(s)
            has = OptionalHasElement(o)
        }
    """)
    session = glinfer.InferenceSession(model, "numpy")
    item = noise(2)
    same, has = session.run(None, {"s": (item, [1, 2, 3])})
    assert [x.tolist() for x in same] == [item.tolist(), [1, 2, 3]]
    assert not has and not np.shares_memory(same[0], item)
    assert session.run(["has"], {"s": [], "o": item})[0]
    with pytest.raises(InputError, match="'s' takes a list"):
        session.run(None, {"s": item})


def test_an_index_out_of_range_raises(backend):
    table = noise(5, 4)
    model = make_model("y = Gather(table, ids)", {"ids": ("int64", [2])}, {"table": table})
    with glinfer.InferenceSession(model, backend) as session:
        for bad in (5, -6, 2**20):
            with pytest.raises(InputError, match="Gather"):
                session.run(None, {"ids": [0, bad]})
        # Its low word is a valid index. WebGL 1 refuses the number itself.
        with pytest.raises(glinfer.GlinferError, match=str(2**32)):
            session.run(None, {"ids": [0, 2**32]})
        np.testing.assert_array_equal(session.run(None, {"ids": [4, -5]})[0], table[[4, 0]])


@pytest.mark.parametrize(
    ("body", "table"),
    [
        ("y = Gather(table, ids)", noise(0, 1)),
        ("twice = Add(ids, ids) rows = Gather(table, twice) y = ReduceSum(rows)", noise(5, 1)),
        ("y = GatherElements(table, ids)", noise(3, 1)),
        ("y = GatherND(table, ids)", noise(3, 1)),
        ("u = Cast<to = 1>(ids) y = ScatterElements(table, ids, u)", noise(3, 1)),
        ("u = Cast<to = 1>(ids) y = ScatterND(table, ids, u)", noise(3, 1)),
    ],
)
def test_every_way_of_indexing_is_checked(backend, body, table):
    feeds = {"table": table, "ids": np.array([[0], [3]])}
    with pytest.raises(InputError, match="out of range"):
        glinfer.InferenceSession(make_model(body, feeds), backend).run(None, feeds)


SHARING = make_model(
    """y_input = Identity(x) y_view = Reshape(x, flat) y_weight = Identity(w) y_shape = Shape(x)
    y_sum = Add(x, w) y_again = Identity(y_sum) y_flat = Reshape(y_sum, flat)""",
    {"x": X},
    {"w": X + 1, "flat": [-1]},
)
SHARED_VALUES = [X, X.ravel(), X + 1, np.array([2, 3]), X + (X + 1), X + (X + 1), (X + (X + 1)).ravel()]


def assert_shared_values(results):
    for got, want in zip(results, SHARED_VALUES, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def test_results_are_the_callers_own(backend):
    x = X.copy()
    with glinfer.InferenceSession(SHARING, backend) as session:
        first, second = session.run(None, {"x": x}), session.run(None, {"x": x})
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *first, *second], 2))
        for result in second:
            result[...] = 0
        session.run(None, {"x": -x})
        assert_shared_values(session.run(None, {"x": x}))
    assert_shared_values(first)
    np.testing.assert_array_equal(x, X)


def test_any_output_can_be_kept_and_fed_to_any_session(backend):
    x = X.copy()
    negate = make_model("y = Neg(x)", {"x": X})
    with glinfer.InferenceSession(SHARING, backend) as session:
        kept = session.run(None, {"x": x}, keep_on_device=[output.name for output in session.get_outputs()])
        x[...] = 0
        session.run(None, {"x": x}, keep_on_device=["y_sum"])
        assert all(isinstance(tensor, glinfer.DeviceTensor) for tensor in kept)
        assert_shared_values([tensor.numpy() for tensor in kept])
        assert_shared_values(pickle.loads(pickle.dumps(kept)))
        for other in (backend, "numpy"):
            with glinfer.InferenceSession(negate, other) as next_session:
                for position in (0, 2, 4):
                    (negated,) = next_session.run(None, {"x": kept[position]})
                    np.testing.assert_allclose(negated, -SHARED_VALUES[position], rtol=1e-6)
                with pytest.raises(InputError, match="'x' must have the shape"):
                    next_session.run(None, {"x": kept[1]})


def test_outputs_can_be_written_into_arrays_even_the_fed_ones():
    model = make_model("y0 = Identity(b) y1 = Identity(a) y2 = Neg(a)", {"a": X, "b": X})
    session = glinfer.InferenceSession(model, "numpy")
    a, b = X.copy(), X + 1
    negated, target = session.run(["y2", "y0"], {"a": a, "b": b}, into={"y0": a, "y1": b})
    assert target is a
    np.testing.assert_array_equal([a, b, negated], [X + 1, X, -X])
    for bad in (np.zeros(6, np.float32), object()):
        with pytest.raises(InputError, match="output 'y2'"):
            session.run(None, {"a": a, "b": b}, into={"y2": bad})
