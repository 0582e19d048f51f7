"""A NaN or an infinity reaches only the results whose window holds it."""

import numpy as np
import pytest

import glinfer
from glinfer._ops import conv_transpose
from support.models import assert_close, check, make_model, noise


def spoiled(x, *places):
    x = x.copy()
    for place, value in zip(places, (np.nan, np.inf, -np.inf), strict=False):
        x[place] = value
    return x


def transposed_by_definition(x, w, strides, dilations, pads, output_padding, group):
    """Each input adds its product with each tap to one place."""
    rank, depth, width = len(strides), w.shape[0] // group, w.shape[1]
    space = (np.array(x.shape[2:]) - 1) * strides + (np.array(w.shape[2:]) - 1) * dilations + 1 + output_padding
    y = np.zeros((len(x), group * width, *space))
    with np.errstate(invalid="ignore"):
        for channel, member, *tap in np.ndindex(w.shape):
            parts = zip(tap, dilations, strides, x.shape[2:], strict=True)
            places = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in parts]
            y[:, channel // depth * width + member, *places] += x[:, channel] * w[channel, member, *tap]
    return y[..., *map(slice, pads[:rank], space - pads[rank:])].astype(np.float32)


def check_transposed(backend, x, w, fed, **geometry):
    attributes = ", ".join(f"{name}={value}" for name, value in geometry.items())
    feeds, constants = ({"x": x, "w": w}, {}) if fed else ({"x": x}, {"w": w})
    model = make_model(f"y = ConvTranspose<{attributes}>(x, w)", feeds, constants)
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        assert_close(session.run(None, feeds), [transposed_by_definition(x, w, **geometry)])


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """A large ConvTranspose is lowered in another way."""
    if request.param == "large":
        monkeypatch.setattr(conv_transpose, "_MAX_COLUMNS", 0)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(("culprit", "fed"), [("x", False), ("w", False), ("w", True)])
@pytest.mark.parametrize("group", [1, 4])
def test_conv_transpose(backend, group, culprit, fed):
    x, w = noise(1, 4, 5, 6), noise(4, 2, 3, 3)
    if culprit == "x":
        x = spoiled(x, (0, 1, 1, 1), (0, 3, 3, 4))
    else:
        w = spoiled(w, (0, 0, 2, 2), (3, 1, 0, 1))
    geometry = {"strides": [2, 2], "dilations": [1, 1], "pads": [0, 1, 0, 1], "output_padding": [1, 1]}
    check_transposed(backend, x, w, fed, **geometry, group=group)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("seed", range(40))
def test_conv_transpose_of_any_geometry(seed):
    rng = np.random.default_rng(seed)
    rank, group = rng.integers(1, 4), int(rng.integers(1, 3))
    strides, dilations, taps = rng.integers(1, [[5], [4], [6]], (3, rank))
    x, w = noise(2, 2 * group, *[5] * rank), noise(2 * group, 2, *taps)
    x = spoiled(x, *(tuple(rng.integers(x.shape)) for _ in range(3)))
    w = spoiled(w, *(tuple(rng.integers(w.shape)) for _ in range(2 * (seed % 3 == 0))))
    lists = {"strides": strides, "dilations": dilations, "pads": rng.integers(3, size=2 * rank)}
    lists["output_padding"] = rng.integers(strides)
    check_transposed("numpy", x, w, seed % 4 == 0, **{k: v.tolist() for k, v in lists.items()}, group=group)


def test_other_windows(backend):
    body = """
        y1 = Conv<strides=[2,1], dilations=[1,2], pads=[1,2,1,2], group=3>(x, thin)
        y2 = Conv<pads=[1,1,1,1]>(x, w)
        y3 = AveragePool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1>(x)
        y4 = Col2Im<strides=[2,1], pads=[1,0,0,1]>(columns, image, block)
        y5 = Resize<mode="linear", antialias=1>(x, "", scales)
        y6 = CumSum(x, last)
    """
    feeds = {"x": spoiled(noise(1, 3, 10, 15), (0, 1, 3, 4), (0, 2, 9, 14)), "columns": noise(1, 6, 18)}
    feeds["columns"] = spoiled(feeds["columns"], (0, 2, 7), (0, 5, 17))
    constants = {"thin": noise(6, 1, 3, 3), "w": noise(5, 3, 3, 3), "scales": np.float32([1, 1, 0.8, 0.4])}
    check(backend, body, feeds, constants | {"image": np.int64([7, 6]), "block": np.int64([3, 2]), "last": 3})
