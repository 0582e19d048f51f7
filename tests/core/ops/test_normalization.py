"""The normalisations and the losses, at ranks, opsets and types that ONNX's node tests leave out."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise

PER_CHANNEL = {name: noise(6, seed=seed) ** 2 + 0.1 for seed, name in enumerate(["scale", "bias", "mean", "variance"])}


def run(body, feeds, constants, opset, backend="numpy"):
    with glinfer.InferenceSession(
        make_model(body, feeds, constants, opset), backend=backend, host_fallback=False
    ) as session:
        return session.run(None, feeds)


def test_normalisations(backend):
    body = """
        y1 = BatchNormalization(x, scale, bias, mean, variance)
        y2 = InstanceNormalization(x, scale, bias)
        y3 = GroupNormalization<num_groups=2>(x, scale, bias)
        y4, y5, y6 = LayerNormalization<axis=2>(x, gain)
        y7 = LRN<size=3, alpha=0.5>(x)
    """
    check(backend, body, {"x": noise(2, 6, 3, 5)}, {**PER_CHANNEL, "gain": noise(3, 5)}, opset=21)


@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 5), (2, 6, 2, 3, 2)])
def test_batch_normalization_at_any_rank(shape):
    inputs = "(x, scale, bias, mean, variance)"
    check("numpy", f"y = BatchNormalization{inputs}", {"x": noise(*shape)}, PER_CHANNEL, opset=9)
    check("numpy", f"y1, y2, y3 = BatchNormalization<training_mode=1>{inputs}", {"x": noise(*shape)}, PER_CHANNEL)


def test_batch_normalization_for_each_position():
    constants = {name: values.reshape(2, 3) for name, values in PER_CHANNEL.items()}
    body = "y = BatchNormalization<spatial=0>(x, scale, bias, mean, variance)"
    check("numpy", body, {"x": noise(4, 2, 3)}, constants, opset=7)


def test_group_normalization_18_scales_each_group():
    feeds, scale, bias = {"x": noise(2, 6, 5)}, noise(2), noise(2, seed=1)
    groups = feeds["x"].reshape(2, 2, -1)
    want = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = want * scale[:, None] + bias[:, None]
    got = run("y = GroupNormalization<num_groups=2>(x, scale, bias)", feeds, {"scale": scale, "bias": bias}, 18)
    assert_close(got, [want.reshape(2, 6, 5)])


def test_statistics_survive_large_half_floats_and_zeros(backend):
    body = "y1 = LayerNormalization(x, one) y2 = LpNormalization(x)"
    got = run(body, {"x": np.float16([[3000, -4000], [0, 0]])}, {"one": np.float16([1, 1])}, 18, backend)
    assert_close(got, [np.float16([[1, -1], [0, 0]]), np.float16([[0.6, -0.8], [0, 0]])], 1e-3)


def test_losses_skip_ignored_labels(backend):
    body = "y = SoftmaxCrossEntropyLoss<ignore_index=-100>(scores, labels, weights)"
    feeds = {"scores": noise(2, 6, 3), "labels": np.int64([[0, -100, 5], [2, 2, -100]])}
    check(backend, body, feeds, {"weights": PER_CHANNEL["scale"]})


def test_a_label_out_of_range_is_an_error():
    with pytest.raises(glinfer.GlinferError, match="out of range"):
        run("y = NegativeLogLikelihoodLoss(x, labels)", {"x": noise(2, 3), "labels": np.int64([0, 3])}, {}, 18)
