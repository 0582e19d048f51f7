"""What ONNX's node tests leave out: old opsets, edge values, empty tensors, bad indices and invalid models."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import glinfer
from glinfer.errors import InputError, ModelError
from support.models import assert_close, check, make_model, noise

LARGEST = 2**63 - 1


def run(body, feeds, constants=None, opset=18, backend="numpy"):
    with glinfer.InferenceSession(make_model(body, feeds, constants, opset), backend=backend) as session:
        return session.run(None, feeds)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax(x) y2 = LogSoftmax<axis=0>(x) y3 = Hardmax(x)"),
        (11, "y = Softmax<axis=-2>(x) y2 = Hardmax<axis=0>(x)"),
        (7, "y = Clip<min=-0.5>(x) y2 = Clip<min=0.0, max=0.3>(x)"),
        (7, "y = Slice<starts=[1, -3], ends=[100, -1], axes=[0, 2]>(x)"),
        (7, 'y = Pad<pads=[0,1,2,0,0,-1], value=2.5>(x) y2 = Pad<pads=[0,1,2,0,2,0], mode="reflect">(x)'),
        (7, "y, y2 = Split<axis=2, split=[1, 3]>(x) y3, y4 = Split(x)"),
        (7, "u = Unsqueeze<axes=[3, 0]>(x) y = Squeeze<axes=[3]>(u) y2 = Squeeze(u)"),
        (7, "y, y2 = TopK<k=2, axis=1>(x)"),
        (7, "y = ReduceSum<axes=[0, 2], keepdims=0>(x) y2 = ReduceLogSumExp<axes=[1]>(x) y3 = ReduceL2(x)"),
        (7, "y = Dropout<ratio=0.3>(x)"),
        (9, "i = ArgMin<axis=2>(x) u = ReduceMax<axes=[2]>(x) y = Scatter<axis=2>(x, i, u)"),
    ],
)
def test_old_opsets(opset, body):
    check("numpy", body, {"x": noise(2, 3, 4)}, opset=opset)


def test_every_kind_of_slice():
    places = (-LARGEST - 1, -7, -5, -2, 0, 2, 5, 100)
    spans = [s for s in itertools.product(places, places, (1, 2, -1, -3, 2**40)) if s[2] > 0 or s[0] >= -5]
    body = " ".join(f"y{n} = Slice(x, start{n}, end{n}, axis, step{n})" for n in range(len(spans)))
    constants = {f"{k}{n}": [v] for n, s in enumerate(spans) for k, v in zip(("start", "end", "step"), s, strict=True)}
    x = noise(5)
    assert_close(run(body, {"x": x}, constants | {"axis": [0]}), [x[slice(*span)] for span in spans], 0)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pads_longer_than_the_axis_and_negative_ones(backend, mode):
    x = noise(1, 3, 6)
    got = run(f'y = Pad<mode="{mode}">(x, p)', {"x": x}, {"p": [2, 7, -2, 1, 5, 3]}, 19, backend)
    assert_close(got, [np.pad(x[..., 2:], [(2, 1), (7, 5), (0, 3)], mode)], 0)


def test_activations_far_from_zero(backend):
    x = np.float32([-1e4, -100, -20, -1e-6, 0, 1e-6, 20, 100, 1e4])
    wide = x.astype(float)
    softplus = np.logaddexp(wide, 0)
    elu = np.where(x < 0, np.expm1(np.minimum(wide, 0)), wide)
    want = [softplus, wide * np.tanh(softplus), elu, wide * np.exp(-np.logaddexp(-wide, 0))]
    got = run("y = Softplus(x) y2 = Mish(x) y3 = Elu(x) y4 = Swish(x)", {"x": x}, opset=24, backend=backend)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37)


def test_constant_exponents_mean_what_pow_does(backend):
    x = np.float32([-np.inf, -2, 0, 0.25, 3, np.inf, np.nan])
    exponents = np.float32([0, 1, 2, 3, 4, -1, -2, 0.5, -0.5])
    body = " ".join(f"y{n} = Pow(x, e{n})" for n in range(len(exponents)))
    with np.errstate(all="ignore"):
        want = x ** exponents[:, None].repeat(len(x), 1)
    got = run(body, {"x": x}, {f"e{n}": e for n, e in enumerate(exponents)}, backend=backend)
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_reductions_of_infinities_and_nan(backend):
    x = np.float32([[-np.inf, -np.inf, -np.inf], [1, np.inf, np.inf], [2, np.nan, 5], [1000, 1000, -1000]])
    body = "y = ReduceLogSumExp<axes=[1], keepdims=0>(x) y2 = ArgMax<axis=1, keepdims=0>(x)"
    want = [np.float32([-np.inf, np.inf, np.nan, 1000 + np.log(2)]), np.int64([0, 1, 1, 0])]
    assert_close(run(body, {"x": x}, opset=13, backend=backend), want, 1e-6)


def test_a_sum_of_more_inputs_than_a_step_takes(backend):
    feeds = {f"x{n}": noise(3, 1 + n % 2, seed=n) for n in range(40)}
    check(backend, f"y = Mean({','.join(list(feeds)[1::2])}) y2 = Max({','.join(feeds)})", feeds)


def test_large_integers_stay_exact():
    feeds = {"x": np.int64([3, -3]), "start": np.array(2**40), "limit": np.array(2**40 + 5)}
    got = run("y = Pow(x, e) y2 = Range(start, limit, two)", feeds, {"e": np.float32(39), "two": 2})
    assert_close(got, [np.int64([3**39, -(3**39)]), np.arange(2**40, 2**40 + 5, 2)])


def test_casts_to_and_from_strings():
    feeds = {"n": np.array([str(LARGEST), "-12", "100.5"], object), "f": np.float32([0.1, 3, -np.inf, np.nan])}
    numbers, texts = run("y = Cast<to=7>(n) y2 = Cast<to=8>(f)", feeds)
    assert numbers.tolist() == [LARGEST, -12, 100]
    assert texts.tolist() == ["0.1", "3", "-INF", "NaN"]
    with pytest.raises(InputError, match="cannot read 'twelve' as float32"):
        run("y = Cast<to=1>(n)", {"n": np.array(["twelve"], object)})


@pytest.mark.parametrize("saturate", [0, 1])
def test_every_half_float_rounds_to_the_narrow_types(backend, saturate):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32)
    names = ("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1")
    codes = [onnx.TensorProto.DataType.Value(name) for name in names]
    body = " ".join(f"n{to} = Cast<to={to}, saturate={saturate}>(x) y{to} = Cast<to=1>(n{to})" for to in codes)
    convert = numpy_helper.saturate_cast if saturate else np.ndarray.astype
    want = [convert(x, helper.tensor_dtype_to_np_dtype(to)).astype(np.float32) for to in codes]
    assert_close(run(body, {"x": x}, opset=24, backend=backend), want, 0)


def test_integers_wrap_to_four_bits(backend):
    body = "n = Cast<to=22>(x) y = Cast<to=6>(n) u = Cast<to=21>(x) y2 = Cast<to=6>(u)"
    got = run(body, {"x": np.int64([-9, -8, -1, 7, 8, 200])}, opset=21, backend=backend)
    assert_close(got, [np.int32([7, -8, -1, 7, -8, -8]), np.int32([7, 8, 15, 7, 8, 8])])


def test_four_bit_constants_are_read_as_they_are(backend):
    weights = np.arange(-8, 8).reshape(4, 4)
    packed = {"w": weights.astype(helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))}
    model = make_model("t = Transpose(w) f = Cast<to=1>(t) y = Mul(f, x)", {"x": noise(4)}, packed, 21)
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        assert_close(session.run(None, {"x": noise(4)}), [weights.T.astype(np.float32) * noise(4)])


def test_every_form_of_constant():
    model = make_model(
        'y = Constant<value_ints=[1, 2]>() y2 = Constant<value_float=0.5>() y3 = Constant<value_string="a">()'
        "y4 = Constant()",
        {},
    )
    values, places = numpy_helper.from_array(np.float32([5, 6])), numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    sparse = helper.make_sparse_tensor(values, places, [2, 2])
    model.graph.node[-1].attribute.append(helper.make_attribute("sparse_value", sparse))
    with glinfer.InferenceSession(model, backend="numpy") as session:
        want = [np.int64([1, 2]), np.float32(0.5), np.array("a", object), np.float32([[0, 5], [6, 0]])]
        assert_close(session.run(None, {}), want)


def test_an_empty_batch(backend):
    body = """y = Reshape(x, flat) y2 = Tile(x, twice) y3 = ArgMax<axis=1>(x) y4, y5 = TopK<axis=1>(x, k)
        y6 = LogSoftmax(x) y7 = ReduceSum(x, first) y8 = CumSum(x, first) y9 = Gather<axis=2>(x, k)"""
    constants = {"flat": [0, -1], "twice": [2, 2, 2], "k": [2], "first": [0]}
    got = run(body, {"x": noise(0, 3, 4)}, constants, backend=backend)
    shapes = [(0, 12), (0, 6, 8), (0, 1, 4), (0, 2, 4), (0, 2, 4), (0, 3, 4), (1, 3, 4), (0, 3, 4), (0, 3, 1)]
    assert [y.shape for y in got] == shapes
    assert not got[6].any()


@pytest.mark.parametrize("index", [3, -4, 2**32])
@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(x, i)",
        "y = GatherElements(x, i)",
        "y = GatherND(x, i)",
        "y = ScatterElements(x, i, u)",
        "y = ScatterND(x, i, u)",
        "y = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)",
    ],
)
def test_an_index_out_of_range_raises(body, index):
    feeds = {"x": noise(3, 1), "i": np.int64([[0], [index]]), "u": noise(2, 1), "lengths": np.int64([1, index, 0])}
    with pytest.raises(InputError, match=f"index {index} is out of range"):
        run(body, feeds)


def test_an_index_computed_on_the_device_is_checked_on_every_run(backend):
    model = make_model("j = Add(i, i) y = Gather(x, j)", {"x": noise(5), "i": np.int32([0])})
    with glinfer.InferenceSession(model, backend=backend) as session:
        assert session.run(None, {"x": noise(5), "i": np.int32([2])})[0] == noise(5)[4]
        with pytest.raises(InputError, match="index 6 is out of range"):
            session.run(None, {"x": noise(5), "i": np.int32([3])})


@pytest.mark.parametrize(
    ("body", "values", "message"),
    [
        ("y = Reshape(x, c)", [4, -1], "cannot reshape"),
        ("y = Reshape(x, c)", [6, 1, 0], "no size to copy"),
        ("y = Squeeze(x, c)", [0], "cannot squeeze"),
        ("y = Unsqueeze(x, c)", [0, -4], "one axis twice"),
        ("y = Slice(x, c, c, c, c)", [0], "step cannot be 0"),
        ("y, y2 = Split<axis=1>(x, c)", [1, 1], "cannot split"),
        ("y = Tile(x, c)", [2], "cannot tile"),
        ("y = Pad(x, c)", [1, 1], "two sizes for each"),
        ('y = Pad<mode="mirror">(x, c)', [0, 0, 0, 0], "mode must be one of"),
        ("y, y2 = TopK(x, c)", [4], "cannot take 4 of 3"),
        ("y = ReduceSum(x, c)", [2], "axis 2 is out of range"),
        ("y = Range(c, c, c)", 0, "delta cannot be 0"),
    ],
)
def test_an_invalid_node_is_named_with_its_fault(body, values, message):
    with pytest.raises(ModelError, match=f"'y'.*{message}"):
        run(body, {"x": noise(2, 3)}, {"c": values})
