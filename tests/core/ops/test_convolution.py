"""Convolution and pooling, where ONNX's node tests do not reach: odd geometry, old opsets and changing sizes."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise, onnxruntime_run


def test_convolutions_in_one_to_three_dimensions(backend):
    body = """
        y1 = Conv<strides=[3], dilations=[2], pads=[4,1], group=2>(a, wa, bias)
        y2 = Conv<strides=[2,3], auto_pad="SAME_LOWER">(b, wb)
        y3 = Conv<pads=[0,1,2,1,0,0]>(c, wc)
    """
    feeds = {"a": noise(2, 4, 17), "b": noise(1, 3, 8, 7), "c": noise(1, 2, 3, 4, 5)}
    check(
        backend,
        body,
        feeds,
        {"wa": noise(6, 2, 3), "bias": noise(6), "wb": noise(5, 3, 3, 4), "wc": noise(3, 2, 2, 2, 3)},
    )


def test_a_last_layer_of_few_results(backend):
    weights = {"w": noise(3, 12, 3, 3), "bias": noise(3), "v": noise(1, 12, 1, 5)}
    check(backend, "y1 = Conv<pads=[1,1,1,1]>(x, w, bias) y2 = Conv(x, v)", {"x": noise(2, 12, 9, 11)}, weights)


def test_transposed_convolutions(backend):
    body = """
        y1 = ConvTranspose<strides=[8], pads=[4,4]>(a, wa, bias)
        y2 = ConvTranspose<strides=[2,3], dilations=[2,2], pads=[1,0,2,1], output_padding=[1,0], group=2>(b, wb)
    """
    feeds = {"a": noise(1, 6, 11), "b": noise(2, 4, 5, 3)}
    check(backend, body, feeds, {"wa": noise(6, 3, 16), "bias": noise(3), "wb": noise(4, 3, 3, 4)})


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2, 3, 6])
def test_every_phase_of_a_transposed_convolution(stride, dilation):
    weights = {f"w{taps}": noise(2, 3, taps) for taps in (1, 2, 5)}
    geometry = f"strides=[{stride}], dilations=[{dilation}], pads=[2,1], output_padding=[{stride - 1}]"
    check(
        "numpy", " ".join(f"y{w} = ConvTranspose<{geometry}>(x, {w})" for w in weights), {"x": noise(2, 2, 6)}, weights
    )


@pytest.mark.parametrize("padding", ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "output_shape=[7,10,6]"])
def test_transposed_convolution_works_out_its_padding(padding):
    body = f"y = ConvTranspose<strides=[2,3,1], {padding}>(x, w)"
    check("numpy", body, {"x": noise(1, 2, 3, 4, 5)}, {"w": noise(2, 2, 3, 4, 2)})


def test_pools(backend):
    body = """
        y1, y2 = MaxPool<kernel_shape=[3,2], strides=[2,3], dilations=[1,2], pads=[1,0,0,1], ceil_mode=1>(x)
        y3 = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,2], ceil_mode=1>(x)
        y4 = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)
        y5 = LpPool<kernel_shape=[2,3], p=3>(x)
        y6 = GlobalMaxPool(x)
    """
    check(backend, body, {"x": noise(2, 3, 8, 9) - 3}, opset=19)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_names_the_first_of_equal_maxima(order):
    body = f"y1, y2 = MaxPool<kernel_shape=[2,2,3], pads=[1,0,1,0,1,1], storage_order={order}>(x)"
    check("numpy", body, {"x": noise(2, 2, 3, 4, 5).astype(np.int8)})


@pytest.mark.parametrize(("opset", "length", "last"), [(19, 6, 1), (22, 6, 2 / 3), (22, 7, 1)])
def test_a_window_that_hangs_over_the_pads_counts_whole_from_opset_22(opset, length, last, caplog):
    feeds = {"x": np.ones((1, 1, length), np.float32)}
    body = "y = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    got = glinfer.InferenceSession(make_model(body, feeds, opset=opset), backend="numpy").run(None, feeds)
    assert_close(got, [np.float32([[[1, 1, last]]])])
    assert ("onnxruntime and PyTorch" in caplog.text) == (last != 1)


def test_pools_of_old_opsets():
    body = """
        y1 = MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)
        y2 = AveragePool<kernel_shape=[4], strides=[3], auto_pad="SAME_LOWER">(x)
        y3 = GlobalLpPool<p=3>(x)
    """
    check("numpy", body, {"x": noise(2, 3, 10)}, opset=7)


def test_unpooling_and_folding_columns(backend):
    body = """
        pooled, where = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        y1 = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(pooled, where)
        y2 = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,1]>(columns, image, block)
    """
    feeds = {"x": noise(2, 2, 4, 6), "columns": noise(2, 12, 15)}
    check(backend, body, feeds, {"image": np.int64([7, 6]), "block": np.int64([3, 2])})


def test_new_heights_and_widths_share_a_plan(backend):
    body = """
        a = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)
        b = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(b)
        y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(c, w)
    """
    model = make_model(body, {"x": ("float32", [1, 2, "height", "width"])}, {"w": noise(2, 2, 3, 3)})
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for size in [(20, 30), (33, 26), (21, 21), (34, 27), (19, 40), (24, 25)]:
            feeds = {"x": noise(1, 2, *size)}
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
        assert session._context.plans_made <= 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Conv<kernel_shape=[2,2]>(x, w)", "kernel_shape"),
        ("y = Conv<pads=[1,1]>(x, w)", "pads"),
        ('y = Conv<auto_pad="SAME">(x, w)', "auto_pad"),
        ("y = ConvTranspose<group=3>(x, w)", "group"),
        ("y = MaxPool<kernel_shape=[9,9]>(x)", "does not fit"),
    ],
)
def test_bad_geometry_is_named(body, cause):
    model = make_model(body, {"x": ("float32", [1, 2, "height", "width"])}, {"w": noise(2, 2, 3, 3)})
    with pytest.raises(glinfer.GlinferError, match=cause):
        glinfer.InferenceSession(model, backend="numpy").run(None, {"x": noise(1, 2, 4, 4)})
