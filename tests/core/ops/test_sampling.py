"""Operators that read an image where their data says: grids, regions and deformed windows."""

import itertools

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise, onnxruntime_run

BOXES = np.float32([[0.3, 1.2, 6.1, 9.4], [-2.5, -3, 4.2, 2.1], [5.5, 4.4, 16.3, 12.2], [3.1, 3.2, 3.4, 3.3]])
REGIONS = {"x": noise(2, 3, 11, 13), "boxes": BOXES, "images": np.int64([1, 0, 1, 0])}


def grid_samples(settings):
    return " ".join(
        f'y{n} = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)'
        for n, (mode, padding, aligned) in enumerate(settings)
    )


@pytest.mark.parametrize("space", [(5, 4), (1, 3)])
def test_every_way_to_sample_a_grid(space):
    body = grid_samples(itertools.product(["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]))
    check("numpy", body, {"x": noise(2, 3, *space), "grid": 2 * noise(2, 6, 7, 2)}, opset=20)


def test_grids_on_a_device(backend):
    body = "grid = AffineGrid(theta, size) " + grid_samples([("linear", "zeros", 0), ("cubic", "reflection", 1)])
    feeds = {"x": noise(2, 3, 5, 4), "theta": noise(2, 2, 3)}
    check(backend, body, feeds, {"size": np.int64([2, 3, 6, 7])}, opset=20)


def test_coordinates_far_outside_read_the_padding(backend):
    feeds = {"x": np.float32([[[[1, 2], [3, 4]]]]), "grid": np.float32([[[[1e30, 1e30], [-3e9, 5e9]]]])}
    model = make_model(grid_samples([("linear", "zeros", 0), ("linear", "border", 0)]), feeds, opset=20)
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        assert_close(session.run(None, feeds), [np.float32([[[[0, 0]]]]), np.float32([[[[4, 3]]]])])


def test_deformed_convolution(backend):
    body = "y = DeformConv<group=2, offset_group=2, pads=[1,0,0,1], strides=[1,2]>(x, w, offsets, bias, mask)"
    feeds = {"x": noise(2, 4, 5, 6), "offsets": 2 * noise(2, 24, 5, 3), "mask": noise(2, 12, 5, 3)}
    check(backend, body, feeds, {"w": noise(6, 2, 2, 3), "bias": noise(6)}, opset=19)


def test_regions_on_a_device(backend):
    body = """
        y1 = RoiAlign<output_height=2, output_width=3>(x, boxes, images)
        y2 = MaxRoiPool<pooled_shape=[2,4], spatial_scale=0.9>(x, labelled)
    """
    check(backend, body, {**REGIONS, "labelled": np.c_[np.float32([1, 0, 1, 0]), BOXES]}, opset=16)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 1])
def test_every_way_to_align_regions(opset, mode, samples):
    attributes = f'mode="{mode}", sampling_ratio={samples}, output_height=3, output_width=2, spatial_scale=0.8'
    check("numpy", f"y = RoiAlign<{attributes}>(x, boxes, images)", REGIONS, opset=opset)


def test_regions_change_between_runs():
    inputs = {"x": REGIONS["x"], "boxes": ("float32", ["n", 4]), "images": ("int64", ["n"])}
    model = make_model("y = RoiAlign<output_height=2, output_width=2>(x, boxes, images)", inputs)
    session = glinfer.InferenceSession(model, backend="numpy", host_fallback=False)
    for count, scale in [(4, 0.3), (4, 1), (3, 2), (0, 1), (2, 1.5)]:
        feeds = {"x": REGIONS["x"], "boxes": BOXES[:count] * scale, "images": REGIONS["images"][:count]}
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
    with pytest.raises(glinfer.GlinferError, match="out of range"):
        session.run(None, {**REGIONS, "images": np.int64([0, 1, 2, 0])})
