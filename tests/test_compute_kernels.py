"""The tuned compute kernels, on awkward sizes, against onnxruntime."""

import pytest
from helpers import check, noise

LARGE_GPU = {"cores": 132}


@pytest.mark.parametrize(
    ("a", "b"), [((67, 45), (45, 131)), ((2, 1, 33, 64), (3, 64, 40)), ((1, 300), (300, 70)), ((20, 1030), (1030, 36))]
)
def test_products(compute_backend, a, b):
    check(compute_backend, "p = MatMul(a, b) y = Relu(p)", {"a": noise(*a)}, {"b": noise(*b)}, limits=LARGE_GPU)


def test_convolutions(compute_backend):
    body = """a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) b = Relu(a) c = Conv<pads=[1,1,1,1], group=16>(b, d)
              e = Conv<pads=[1,1,1,1]>(c, f) g = Add(e, b) y = MaxPool<kernel_shape=[3,3]>(g) y2 = GlobalAveragePool(g)"""
    check(
        compute_backend,
        body,
        {"x": noise(2, 3, 21, 19)},
        {"w": noise(16, 3, 3, 3), "d": noise(16, 1, 3, 3), "f": noise(16, 16, 3, 3)},
    )


def test_rows(compute_backend):
    check(compute_backend, "y = Softmax(x) y2 = LayerNormalization(x, s)", {"x": noise(5, 3, 301)}, {"s": noise(301)})


def test_attention(compute_backend):
    feeds = {"q": noise(2, 3, 37, 16), "k": noise(2, 3, 45, 16), "v": noise(2, 3, 45, 40), "m": noise(2, 1, 37, 45)}
    check(
        compute_backend,
        "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) b = Add(s, m) p = Softmax(b) y = MatMul(p, v)",
        feeds,
    )
