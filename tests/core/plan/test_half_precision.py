"""With `precision="float16"`, what carries positions, coordinates or angles is not stored as halves."""

import numpy as np
import pytest

from glinfer.backend import half_precision_tensors
from support.models import check, noise
from support.planned import schedule_of

f32 = np.float32
#: Enough for a product to be tiled: a smaller one is never stored as halves.
ROWS = 128
RATES = f32(1e4 ** -(np.arange(8) / 8))
LAYER = {"w": noise(16, 16) / 4}
PLACES = f32(noise(ROWS, 16) * 100 + 3000)
#: Each has a body, feeds and constants. As halves, its large values would be off by up to 1.
CASES = {
    "rotary angles": (
        """f = Cast<to=1>(at) p = MatMul(rates, f) t = Transpose<perm=[0, 2, 1]>(p) a = Concat<axis=-1>(t, t)
        s = Sin(a) c = Cos(a) h = MatMul(x, w) u = Mul(h, s) v = Mul(h, c) r = Add(u, v) y = MatMul(r, w)""",
        {"at": np.arange(4096).reshape(1, 1, -1), "x": noise(1, 4096, 16)},
        LAYER | {"rates": RATES.reshape(1, 8, 1)},
    ),
    "timestep embedding": (
        """u = Mul(t, thousand) a = Mul(u, rates) s = Sin(a) c = Cos(a) e = Concat<axis=1>(s, c)
        h = MatMul(e, w) y = MatMul(h, w)""",
        {"t": PLACES[:, :1] / 1024},
        LAYER | {"rates": RATES, "thousand": f32(1024)},
    ),
    "phases that a layer shifts": (
        "h = MatMul(x, w) a = Add(h, at) s = Sin(a) c = Cos(a) u = MatMul(s, w) v = MatMul(c, w) y = Add(u, v)",
        {"x": noise(ROWS, 16), "at": PLACES},
        LAYER,
    ),
    "Fourier features": (
        "a = MatMul(x, b) s = Sin(a) y = MatMul(s, u)",
        {"x": noise(ROWS, 16)},
        {"b": noise(16, 256) * 50, "u": noise(256, 16)},
    ),
    "table of angles": (
        "a = Gather(table, at) s = Sin(a) y = MatMul(s, w)",
        {"at": np.arange(8) * 30},
        LAYER | {"table": noise(256, 16) * 1000},
    ),
    "table of positions": (
        "d = Sub(places, at) r = Relu(d) b = Min(r, one) y = MatMul(b, u)",
        {"at": f32([[3001], [3003], [3005], [3007]])},
        {"places": np.arange(4096, dtype=f32), "one": f32(1), "u": (np.arange(4096)[:, None] % 3000 < 9) * noise(4)},
    ),
    "sampling grid": (
        "h = MatMul(x, w) o = Reshape(h, pairs) g = Add(o, base) s = GridSample(image, g) y = MatMul(s, u)",
        {"x": noise(ROWS, 16) / 100, "image": noise(1, 2, 4, 2000)},
        LAYER | {"pairs": [1, ROWS // 2, 16, 2], "base": np.tanh(noise(1, ROWS // 2, 16, 2)), "u": noise(16, 4)},
    ),
    "boxes": (
        "h = MatMul(x, w) c = Add(h, anchors) t = Transpose(c) s = ReduceMin(t, last) y = Sub(t, s)",
        {"x": noise(ROWS, 16)},
        LAYER | {"anchors": np.full((ROWS, 16), 3000, f32), "last": [-1]},
    ),
    "an index": (
        """h = MatMul(x, w) p = Add(h, at) i = ArgMax<axis=1, keepdims=0>(p) g = Gather(w, i) q = MatMul(p, none)
        y = Add(g, q)""",
        {"x": noise(ROWS, 16), "at": np.full((ROWS, 16), 30000, f32), "none": np.zeros((16, 16), f32)},
        LAYER,
    ),
}


@pytest.mark.parametrize("backend", ["gl", "webgl2"], indirect=True)  # one of each kernel set
@pytest.mark.parametrize("name", CASES)
def test_positions_coordinates_and_angles_stay_wide(backend, name):
    check(backend, *CASES[name], tolerance=3e-3, precision="float16")


@pytest.mark.parametrize("backend", ["webgl1"], indirect=True)
@pytest.mark.parametrize("name", ["rotary angles", "phases that a layer shifts", "boxes"])
def test_they_stay_wide_where_only_halves_can_be_rendered(backend, name):
    check(backend, *CASES[name], tolerance=3e-3, precision="float16", limits={"float_targets": False})


@pytest.mark.parametrize("ending", ["y = Softmax(c)", "y = ArgMax<axis=1>(c)", "y = Sin(c)"])
def test_activations_and_weights_are_halves_whatever_follows_the_last_layer(ending):
    body = f"e = Gather(table, at) a = MatMul(e, w) b = MatMul(a, w) r = Add(a, b) c = MatMul(r, w) {ending}"
    schedule = schedule_of(body, {"at": np.arange(8)}, LAYER | {"table": noise(100, 16)})
    products = [step.output for step in schedule.steps if step.operands and step.output.shape == (8, 16)]
    assert half_precision_tensors(schedule) == {*schedule.constants, *products[:2]}
