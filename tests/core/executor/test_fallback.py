"""Nodes whose lowering refuses: they are computed rightly on the host, or the refusal is the error."""

import io

import numpy as np
import pytest
from onnx import TensorProto, defs, helper

import glinfer
from glinfer._executor import reference
from glinfer._executor.opaque import MOVERS
from glinfer._registry import installed
from glinfer.errors import InputError, UnsupportedError
from support.models import assert_close, make_model, noise, onnxruntime_run

f32, i64 = np.float32, np.int64


def run(body, feeds, constants=None, opset=21, backend="numpy", **options):
    with glinfer.InferenceSession(make_model(body, feeds, constants, opset), backend, **options) as session:
        return session.run(None, feeds)


@pytest.fixture
def referred(monkeypatch):
    """The operators that the reference has run."""
    names, run_reference = [], reference.run_reference
    monkeypatch.setattr(
        reference, "run_reference", lambda node, x: names.append(node.op_type) or run_reference(node, x)
    )
    return names


def schemas_of(name):
    return [schema for schema in defs.get_all_schemas_with_history() if (schema.domain, schema.name) == ("", name)]


@pytest.mark.parametrize("name", reference.ALLOWLIST)
def test_the_allowlist_has_every_newer_version_and_attribute(name):
    """When this fails, test what onnx has added below, and then list it. Until then it is refused."""
    allowed = reference.ALLOWLIST[name]
    schemas = [schema for schema in schemas_of(name) if schema.since_version >= min(allowed.versions)]
    assert {schema.since_version for schema in schemas} <= set(allowed.versions)
    assert {attribute for schema in schemas for attribute in schema.attributes} <= set(allowed.attributes)


@pytest.mark.parametrize("unlisted", [{"versions": (9,)}, {"attributes": ()}, {"kinds": "f"}])
def test_what_is_not_on_the_allowlist_is_refused(monkeypatch, unlisted):
    monkeypatch.setitem(reference.ALLOWLIST, "Gemm", reference.ALLOWLIST["Gemm"]._replace(**unlisted))
    with pytest.raises(UnsupportedError, match=r"Gemm 'y'.*does not scale integers by 0\.5"):
        run("y = Gemm<alpha=0.5>(a, a)", {"a": i64([[2]])})


def opsets(name):
    return [opset for opset in reference.ALLOWLIST[name].versions if opset <= defs.onnx_opset_version()]


@pytest.mark.parametrize("opset", opsets("Gemm"))
def test_gemm_scales_integers_by_fractions(referred, opset):
    a, b, c = (np.int32(noise(*shape) * 9) for shape in ((3, 2), (4, 3), (4,)))
    got = run("y = Gemm<alpha=0.5, beta=-1.25, transA=1, transB=1>(a, b, c)", {"a": a, "b": b, "c": c}, opset=opset)
    assert_close(got, [np.int32(0.5 * a.T @ b.T - 1.25 * c)])
    assert referred == ["Gemm"]


RESIZES = [
    'nearest_mode="ceil"',
    'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"',
    'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1',
]


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [*((n, text) for n in opsets("Resize") for text in RESIZES), (18, 'mode="linear", antialias=1, axes=[1, 0]')],
)
def test_resize_by_a_scale_that_is_nearly_one(referred, opset, attributes):
    body, feeds = f"y = Resize<{attributes}>(x, roi, scales)", {"x": noise(9, 10)}
    constants = {"roi": f32([]), "scales": f32([0.6, np.nextafter(f32(1), 0)])}
    want = onnxruntime_run(make_model(body, feeds, constants, opset), feeds)
    assert_close(run(body, feeds, constants, opset), want)
    assert referred == ["Resize"]


@pytest.mark.parametrize("opset", opsets("ScatterND"))
@pytest.mark.parametrize(
    ("reduction", "x", "updates", "want"),
    [("add", ["a", "b"], ["c", "d"], ["a", "bcd"]), ("mul", [1j, 2j], [3j, 1 + 1j], [1j, -6 - 6j])],
)
def test_scatters_reduce_strings_and_complex_numbers(referred, opset, reduction, x, updates, want):
    x, updates, want = (np.array([v], object if reduction == "add" else np.complex64) for v in (x, updates, want))
    body = f"""y = ScatterElements<axis=1, reduction="{reduction}">(x, places, updates)
        y2 = ScatterND<reduction="{reduction}">(x, pairs, updates)"""
    constants = {"places": i64([[1, -1]]), "pairs": i64([[[0, 1], [0, -1]]])}
    assert_close(run(body, {"x": x, "updates": updates}, constants, opset), [want, want])
    assert referred == ["ScatterElements", "ScatterND"]


@pytest.mark.parametrize("pixel_format", ["RGB", "BGR", "Grayscale"])
def test_an_image_is_decoded_to_its_pixel_format(referred, pixel_format):
    image = pytest.importorskip("PIL.Image")
    pixels, file = np.uint8([[[255, 0, 0], [0, 255, 0], [10, 20, 30]]]), io.BytesIO()
    image.fromarray(pixels).save(file, "PNG")
    want = {"RGB": pixels, "BGR": pixels[..., ::-1], "Grayscale": np.uint8([[[76], [150], [18]]])}[pixel_format]
    got = run(f'y = ImageDecoder<pixel_format="{pixel_format}">(x)', {"x": np.frombuffer(file.getvalue(), np.uint8)})
    assert_close(got, [want])
    assert referred == ["ImageDecoder"]


@pytest.mark.skipif(not opsets("DequantizePacked"), reason="needs a newer onnx")
def test_a_packed_format_with_a_codebook(referred):
    """In IQ2_XXS the first entry of the codebook is all 8s, and a sub-block's scale is d (0.5 + its top 4 bits) / 4."""
    block = np.zeros(66, np.uint8)
    block[:2], block[9] = np.float16([3]).view(np.uint8), 0x10
    body = 'y = DequantizePacked<format="gguf:iq2_xxs", shape=[1, 256], output_dtype=10>(x)'
    assert_close(run(body, {"x": block}, opset=29), [np.float16([[9] * 32 + [3] * 224])])
    assert referred == ["DequantizePacked"]


#: For each operator that only moves elements: some nodes, and their opset.
MOVES = {
    "CenterCropPad": ("y = CenterCropPad<axes=[2, 1]>(x, crop)", 18),
    "Concat": ("y = Concat<axis=-2>(x, other, x)", 11),
    "DepthToSpace": ('y = DepthToSpace<blocksize=2, mode="CRD">(x)', 11),
    "Expand": ("y = Expand(x, wider)", 8),
    "Flatten": ("y = Flatten<axis=2>(x)", 9),
    "Gather": ("y = Gather<axis=3>(x, pair)", 11),
    "GatherElements": ("y = GatherElements<axis=2>(x, places)", 11),
    "GatherND": ("y = GatherND<batch_dims=1>(x, column)", 12),
    "OneHot": ("y = OneHot<axis=0>(pair, three, values)", 11),
    "Pad": ('y = Pad(x, pads) y2 = Pad(x, pads, value) y3 = Pad<mode="reflect">(x, pads)', 13),
    "Reshape": ("t = Transpose(x) y = Reshape(t, flat)", 7),
    "Resize": ('y = Resize<nearest_mode="ceil">(x, "", scales)', 13),
    "ReverseSequence": ("y = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)", 10),
    "Scatter": ("y = Scatter<axis=2>(x, places, updates)", 9),
    "ScatterElements": ("y = ScatterElements<axis=2>(x, places, updates)", 11),
    "ScatterND": ("y = ScatterND(x, column, other)", 11),
    "Slice": ("y = Slice<starts=[1], ends=[-1], axes=[1]>(x)", 9),
    "SpaceToDepth": ("y = SpaceToDepth<blocksize=2>(x)", 9),
    "Split": ("y, y2 = Split<axis=1, split=[3, 5]>(x)", 9),
    "SplitToSequence": ("s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, three)", 11),
    "Squeeze": ("y = Squeeze<axes=[0]>(updates)", 9),
    "TensorScatter": ("y = TensorScatter<axis=1>(x, other)", 24),
    "Tile": ("y = Tile(values, twice)", 9),
    "Transpose": ("y = Transpose<perm=[2, 0, 3, 1]>(x)", 9),
    "Trilu": ("y = Trilu<upper=0>(x)", 14),
    "Unsqueeze": ("y = Unsqueeze<axes=[1, 4]>(x)", 9),
    "Upsample": ("y = Upsample(x, scales)", 9),
    "Where": ("y = Where(mask, x, value)", 9),
}
SETTINGS = {
    "crop": [3, 3],
    "wider": [2, 1, 1, 1, 1],
    "pair": [-1, 0],
    "places": [[[[1, 0]]]],
    "column": [[1], [0]],
    "three": 3,
    "pads": [0, 1, 0, 0, 0, 0, 1, 0],
    "flat": [-1],
    "scales": f32([1, 1, 2, 3]),
    "lengths": [3, 2],
    "twice": [2],
    "mask": [True, False],
}
X = np.arange(1, 65, dtype=f32).reshape(2, 8, 2, 2)
NUMBERS = {
    "x": X,
    "other": X + 100,
    "updates": f32([[[[71, 72]]]]),
    "values": f32([81, 82]),
    "value": np.array(91, f32),
}


def as_strings(numbers):
    return np.array([f"é{n:g}" if n else "" for n in numbers.flat], object).reshape(numbers.shape)


def as_complex(numbers):
    return np.asarray(numbers * (1 + 2j), np.complex64)


@pytest.mark.parametrize("convert", [as_strings, as_complex])
@pytest.mark.parametrize("name", sorted(MOVERS))
def test_strings_and_complex_numbers_move_as_floats_do(referred, name, convert):
    body, opset = MOVES[name]
    want = onnxruntime_run(make_model(body, NUMBERS, SETTINGS, opset), NUMBERS)
    got = run(body, {key: convert(value) for key, value in NUMBERS.items()}, SETTINGS, opset)
    assert_close(got, list(map(convert, want)))
    assert referred == []


def test_every_operator_that_takes_strings_moves_them_or_is_accounted_for():
    def takes_them(schema):
        allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
        kinds = {kind for value in schema.inputs for kind in allowed.get(value.type_str, [value.type_str])}
        return kinds & {"tensor(string)", "tensor(complex64)"}

    def has_its_own_way(s):
        return any(installed().operator(s.domain, s.name, s.since_version, kind) for kind in ("host", "control"))

    names = {s.name for s in defs.get_all_schemas_with_history() if takes_them(s) and not has_its_own_way(s)}
    reading_none = {"Shape", "Size", "SequenceConstruct", "RandomNormalLike", "RandomUniformLike"}
    assert names == MOVERS | reading_none | {"Col2Im", "GridSample", "Gradient"}  # which are refused


def test_noise_takes_the_shape_of_strings(backend):
    (got,) = run("y = RandomUniformLike<dtype=1>(x)", {"x": as_strings(f32([[1, 2, 3]]))}, backend=backend)
    assert got.shape == (1, 3) and len(set(got[0])) == 3


def test_strings_beside_a_device(backend):
    body = "i = ArgMax<axis=1, keepdims=0>(x) y = Gather(labels, i) y_first = Gather(labels, zero)"
    got = run(body, {"x": f32([[0, 1], [1, 0]])}, {"labels": np.array(["a", "b"], object), "zero": 0}, backend=backend)
    assert_close(got, [np.array(["b", "a"], object), np.array("a", object)])


def test_an_index_into_strings_is_checked():
    with pytest.raises(InputError, match="the index 2 is out of range"):
        run("y = Gather(x, i)", {"x": as_strings(f32([1, 2])), "i": i64([2])})


def test_arithmetic_on_strings_is_refused():
    with pytest.raises(UnsupportedError, match="cannot read strings"):
        run('y = Resize<mode="linear">(x, "", scales)', {"x": as_strings(X)}, SETTINGS)


@glinfer.op("Fussy", domain="com.example")
def fussy(x):
    raise UnsupportedError("it dislikes its input")


@pytest.mark.parametrize("host_fallback", [True, False])
@pytest.mark.parametrize("folded", [True, False])
@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("com.example.Fussy(x)", "it dislikes its input"),
        ('com.microsoft.FusedGemm<activation="Odd">(x, x)', "no fused activation 'Odd'"),
        ("com.microsoft.Gelu<novelty=1>(x)", "does not handle the attribute novelty"),
    ],
)
def test_a_refusal_keeps_its_reason(backend, node, reason, folded, host_fallback):
    feeds, constants = ({}, {"x": noise(2, 2)}) if folded else ({"x": noise(2, 2)}, {})
    with pytest.raises(UnsupportedError, match=reason):
        run(f"y = {node}", feeds, constants, backend=backend, plugins=[fussy], host_fallback=host_fallback)


def test_an_operator_with_no_implementation_is_refused():
    with pytest.raises(UnsupportedError, match=r"Gradient 'y': it is not implemented at opset 1 of ai\.onnx\.preview"):
        run('y = ai.onnx.preview.training.Gradient<xs=["x"], y="x">(x)', {"x": noise(2)})


def test_a_model_in_onnxruntimes_blocked_layout_is_told_how_to_be_saved():
    model = make_model("y = com.microsoft.nchwc.ReorderInput(x)", {"x": noise(1, 8, 2, 2)})
    with pytest.raises(UnsupportedError, match=r"ReorderInput \(domain com\.microsoft\.nchwc.*ORT_ENABLE_EXTENDED"):
        glinfer.InferenceSession(model, "numpy")


def typed(values, name):
    return f32(values).astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)))


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT6E2M3", "FLOAT6E3M2"])
def test_quantizing_to_floats_without_saturation(backend, name):
    if not hasattr(TensorProto, name):
        pytest.skip("needs a newer onnx")
    x, scale = f32([[0.03, -0.4, 1.3, 9.1, 50, -700, 1e6]] * 2), f32([0.5, 2])
    opset = max(schema.since_version for schema in schemas_of("QuantizeLinear"))
    body = "y = QuantizeLinear<saturate=0, axis=0>(x, scale, zero)"
    [got] = run(body, {"x": x}, {"scale": scale, "zero": typed([0, 0], name)}, opset, backend)
    want = typed(x / scale[:, None], name)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(f32(got), f32(want))


def test_a_product_of_quantized_floats_keeps_their_fractions(backend):
    a, b = typed([[0.5, 1.5], [-2.25, 0.75]], "FLOAT8E4M3FN"), typed([[1.5], [-0.25]], "FLOAT8E4M3FN")
    constants = {"one": f32(1), "step": f32(1 / 16), "zero": typed(0, "FLOAT8E4M3FN"), "offset": np.int8(3)}
    body = """y = QLinearMatMul(a, one, zero, b, one, zero, step, offset)
        q = QLinearMatMul(a, one, zero, b, one, zero, step, zero) y2 = Cast<to=1>(q)"""
    assert_close(run(body, {"a": a, "b": b}, constants, backend=backend), [np.int8([[9], [-54]]), f32([[6], [-56]])])
