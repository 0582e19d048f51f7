"""Random networks against onnxruntime, large enough to reach the tuned kernels, over sizes that change.

GLINFER_TEST_SEEDS=1000:1100 runs other seeds.
"""

import math
import os
import random

import numpy as np
import pytest

import glinfer
from support.architectures import Net
from support.models import assert_close, noise, onnxruntime_run

CHOSEN = os.environ.get("GLINFER_TEST_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else range(3)
LIMITS = [{"cores": 132}, {"cores": 3, "shared_bytes": 16384, "bindings": 8}, {"cores": 132, "groups": 7}, {}]


class RandomNet(Net):
    def __init__(self, seed):
        super().__init__()
        self.pick = random.Random(seed).choice

    def weights(self, *shape, role="w"):
        terms = shape[0] if len(shape) == 2 else math.prod(shape[1:])
        values = noise(*shape, seed=len(self.constants)) / math.sqrt(terms)
        return self._constant(1 + np.abs(values) / 4 if role in "gv" and len(shape) == 1 else values)

    def activate(self, x):
        return self(self.pick(["Relu", "HardSwish", "Tanh", "LeakyRelu", "Identity"]), x)

    def image_block(self, x, width):
        pick, after = self.pick, self.pick([6, 13, 16, 24, 40, 72])
        match pick(["plain", "grouped", "residual", "excite", "dense", "pool", "transposed", "shuffle"]):
            case "plain":
                return self.activate(self.conv(x, width, after, pick([1, 3, 3, 5]), pick([1, 1, 2]))), after
            case "grouped":
                groups = pick([*[n for n in range(1, width + 1) if width % n == 0][-3:], math.gcd(width, 2)])
                return self.activate(self.conv(x, width, width, pick([3, 3, 5, 7]), pick([1, 2]), groups)), width
            case "residual":
                inner = self.activate(self.conv(x, width, after, pick([1, 3])))
                return self.activate(self("Add", self.conv(inner, after, width, pick([1, 3])), x)), width
            case "excite":
                gate = self.conv(self("Relu", self.conv(self("GlobalAveragePool", x), width, 5)), 5, width)
                return self("Mul", x, self("Sigmoid", gate)), width
            case "dense":
                return self("Concat<axis=1>", x, self.conv(self.activate(x), width, after, 3)), width + after
            case "pool":
                return self(f"{pick(['Max', 'Average'])}Pool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>", x), width
            case "transposed":
                window = pick([2, 3, 4])
                return self("ConvTranspose<strides=[2, 1]>", x, self.weights(width, after, window, window)), after
        split = self("Reshape", self("Transpose<perm=[0, 2, 3, 1]>", x), [0, 0, 0, math.gcd(width, 2), -1])
        mixed = self("Reshape", self("Transpose<perm=[0, 1, 2, 4, 3]>", split), [0, 0, 0, width])
        return self("Transpose<perm=[0, 3, 1, 2]>", self.linear(self.norm(mixed, width), width, after)), after


def image_network(net):
    x, width = "x", net.pick([3, 8, 17])
    inputs, side = {"x": ("float32", ["n", width, "h", "w"])}, net.pick([9, 14, 21])
    sizes = [(2, side, side + 2), (3, side + 4, side + 2), (4, side + 1, side + 5), (2, side + 2, side + 3)]
    feeds = [{"x": noise(n, width, h, w)} for n, h, w in sizes]
    for _ in range(3):
        x, width = net.image_block(x, width)
    return net.model(x, inputs), feeds


def branching_network(net):
    """Each layer reads any earlier ones, so that joins nest, overlap and share their parts."""
    pick, values = net.pick, [("x", 8)]
    for _ in range(12):
        (x, width), after = pick(values[-4:]), pick([4, 8, 12])
        match pick(["join", "join", "convolve", "convolve", "norm first", "pool", "residual"]):
            case "join":
                parts = [pick(values[-5:]) for _ in range(pick([1, 1, 2, 4]))] + [(net.conv(x, width, after), after)]
                values.append((net("Concat<axis=1>", *(part for part, _ in parts)), sum(n for _, n in parts)))
            case "convolve":
                values.append((net.activate(net.conv(x, width, after, pick([1, 3]))), after))
            case "norm first":
                normed = net("BatchNormalization", x, *(net.weights(width, role=role) for role in "gbmv"))
                values.append((net.conv(net("Relu", normed), width, after), after))
            case "pool":
                values.append((net("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>", x), width))
            case "residual":
                values.append((net("Add", net.conv(*pick(values), width), x), width))
    output = net("Sum", *(net.conv(x, width, 4) for x, width in values[-5:]))
    feeds = [{"x": noise(n, 8, side, 6)} for n, side in ((2, 7), (3, 7), (4, 10))]
    return net.model(output, {"x": ("float32", ["n", 8, "h", 6])}), feeds


def text_network(net):
    width, first = 12 * net.pick([2, 3, 4, 8]), net.pick([5, 19, 40])
    mask = net.pick([None, net("Unsqueeze", "mask", [1, 2])])
    x = net("Add", net.attention(net.norm("x", width), width, mask), "x")
    x = net.norm(net("Add", net.perceptron(x, width), x), width)
    inputs = {"x": ("float32", ["n", "length", width]), "mask": ("float32", ["n", "length"])}
    sizes = [(2, first), (2, first + 14), (3, first + 29), (2, first + 3)]
    return net.model(x, inputs), [{"x": noise(*size, width), "mask": noise(*size)} for size in sizes]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_network(compute_backend, seed):
    net = RandomNet(f"{seed} {compute_backend}")
    model, all_feeds = (image_network, text_network, branching_network)[seed % 3](net)
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False, limits=net.pick(LIMITS)) as session:
        for feeds in all_feeds:
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds), 1e-4)
