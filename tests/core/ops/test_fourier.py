"""Transforms against NumPy's in float64, which is more exact than onnxruntime at long lengths."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise


def run(backend, body, feeds, constants=None):
    model = make_model(body, feeds, constants, opset=20)
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        return session.run(None, feeds)


def as_pairs(values):
    return np.stack([values.real, values.imag], axis=-1).astype(np.float32)


def as_complex(pairs):
    return pairs.astype(np.float64) @ [1, 1j]


@pytest.mark.parametrize("length", [2, 15, 400, 521, 1042, 4096])
@pytest.mark.parametrize("given", [40, 5000])
def test_transforms_pad_or_cut_to_any_length(length, given):
    body = """
        y1 = DFT(x, length)
        y2 = DFT<inverse=1>(x, length)
        y3 = DFT<onesided=1>(real, length)
        y4 = DFT<inverse=1, onesided=1>(x, length)
    """
    feeds = {"x": noise(2, given, 2), "real": noise(2, given, 1)}
    x, real = as_complex(feeds["x"]), feeds["real"][..., 0].astype(np.float64)
    want = [as_pairs(y) for y in (np.fft.fft(x, length), np.fft.ifft(x, length), np.fft.rfft(real, length))]
    want.append(as_pairs(np.fft.irfft(x, length))[..., :1])
    assert_close(run("numpy", body, feeds, {"length": np.int64(length)}), want, 2e-6)


def test_a_long_transform_along_an_inner_axis(backend):
    x = noise(1, 6000, 2, 2)
    got = run(backend, "y = DFT(x, , axis)", {"x": x}, {"axis": np.int64(1)})
    assert_close(got, [as_pairs(np.fft.fft(as_complex(x), axis=1))], 2e-6)


def test_spectrograms_of_new_lengths_share_a_plan(backend):
    body = "window = HannWindow(length) y = STFT(x, step, window)"
    model = make_model(body, {"x": ("float32", [1, "samples", 1])}, {"length": np.int64(40), "step": np.int64(16)})
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for samples in (200, 333, 161, 512):
            x = noise(1, samples, 1)
            frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 40, axis=1)[:, ::16]
            assert_close(session.run(None, {"x": x}), [as_pairs(np.fft.rfft(frames * np.hanning(41)[:-1]))])
        assert session._context.plans_made <= 2


def test_constant_mel_filters_need_no_host(backend):
    body = "filters = MelWeightMatrix(bands, length, rate, low, high) y = MatMul(x, filters)"
    integers = {"bands": np.int64(80), "length": np.int64(400), "rate": np.int64(16000)}
    check(backend, body, {"x": noise(3, 201)}, {**integers, "low": np.float32(20), "high": np.float32(7600)})
