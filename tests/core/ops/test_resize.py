"""Resize and Upsample."""

import itertools

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise, onnxruntime_run

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
FILTERS = [
    *(f'nearest_mode="{rounding}"' for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    'mode="linear"',
    'mode="linear", antialias=1',
    'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1',
    'mode="cubic", antialias=1',
]
CONSTANTS = {
    "roi": np.float32([0, 0, 0.1, -0.2, 1, 1, 0.93, 1.13]),
    "scales": np.float32([1, 1, 0.7, 1.5]),
    "sizes": np.int64([1, 2, 1, 16]),
}


def resizes(attributes):
    return " ".join(f"y{n} = Resize<{given}>(x, roi, {target})" for n, (given, target) in enumerate(attributes))


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_every_filter_with_every_transformation(transformation):
    common = f'coordinate_transformation_mode="{transformation}", extrapolation_value=3.0'
    body = resizes(itertools.product([f"{common}, {given}" for given in FILTERS], ["scales", '"", sizes']))
    check("numpy", body, {"x": noise(1, 2, 10, 7)}, CONSTANTS, opset=19)


def test_each_filter_on_a_device(backend):
    cropping = 'mode="linear", coordinate_transformation_mode="tf_crop_and_resize"'
    body = resizes((given, "scales") for given in (FILTERS[0], FILTERS[4], FILTERS[7], cropping))
    check(backend, body, {"x": noise(1, 2, 10, 7)}, CONSTANTS, opset=19)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    feeds, up = {"x": noise(1, 2, 10, 7)}, {"scales": np.float32([1, 1, 1.7, 3])}
    check("numpy", f'y = Upsample<mode="{mode}", scales=[1.0, 1.0, 1.7, 3.0]>(x)', feeds, opset=7)
    check("numpy", f'y = Upsample<mode="{mode}">(x, scales)', feeds, up, opset=9)
    check("numpy", f'y = Resize<mode="{mode}">(x, scales)', feeds, {"scales": CONSTANTS["scales"]}, opset=10)
    body = f'y = Resize<mode="{mode}", coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, none, sizes)'
    check("numpy", body, feeds, {"none": np.float32([]), "sizes": np.int64([1, 2, 15, 4])}, opset=11)


def test_the_nearest_pixel_is_exact_on_long_axes(backend):
    body = 'y = Resize<nearest_mode="floor">(x, "", "", sizes)'
    model = make_model(body, {"x": ("float32", ["length"]), "sizes": ("int64", [1])})
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for length, new_length in [(50021, 70001), (60013, 41011), (41, 41 * 47)]:
            got = session.run(None, {"x": np.arange(length, dtype=np.float32), "sizes": np.int64([new_length])})
            want = ((2 * np.arange(new_length) + 1) * length - new_length) // (2 * new_length)
            np.testing.assert_array_equal(got[0], want.clip(0))


def test_integers_are_rounded_and_saturated():
    feeds = {"x": np.uint8([0, 0, 255, 255])}
    model = make_model('y = Resize<mode="cubic">(x, "", scales)', feeds, {"scales": np.float32([2])})
    got = glinfer.InferenceSession(model, backend="numpy", host_fallback=False).run(None, feeds)
    assert_close(got, [np.uint8([0, 0, 0, 58, 197, 255, 255, 255])])


def test_new_sizes_share_a_plan(backend):
    body = """
        y1 = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, "", twice)
        small = Resize<mode="linear">(x, "", half)
        sizes = Shape(x)
        y2 = Resize<mode="linear", coordinate_transformation_mode="align_corners">(small, "", "", sizes)
    """
    scales = {"twice": np.float32([1, 1, 2, 2]), "half": np.float32([1, 1, 0.5, 0.5])}
    model = make_model(body, {"x": ("float32", [1, 2, "height", "width"])}, scales)
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for size in [(8, 12), (13, 10), (9, 9), (14, 7), (15, 19)]:
            feeds = {"x": noise(1, 2, *size)}
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
        assert session._context.plans_made <= 2
