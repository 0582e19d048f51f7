"""A few seconds of each kind of kernel, which CI repeats on every GL version."""

import numpy as np
from onnx.reference import ReferenceEvaluator

import glinfer
from support.models import assert_close, make_model, noise


def check(backend, body, feeds, constants=None):
    # The oracle is not onnxruntime, whose import crashes on an emulated Arm processor.
    model = make_model(body, feeds, constants)
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        assert_close(session.run(None, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_convolutions(backend):
    body = """
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)
        r = Relu(a)
        d = Conv<pads = [1, 1, 1, 1], group = 8>(r, depthwise)
        s = Add(d, r)
        y_pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)
        y_mean = GlobalAveragePool(s)
    """
    weights = {"w": noise(8, 3, 3, 3), "b": noise(8), "depthwise": noise(8, 1, 3, 3)}
    check(backend, body, {"x": noise(2, 3, 13, 11)}, weights)


def test_a_transformer_layer(backend):
    body = """
        x = Gather(table, ids)
        q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        bent = Erf(mixed)
        y = LayerNormalization(bent, scale)
    """
    weights = {"table": noise(50, 12), "w": noise(12, 12) / 12, "scale": noise(12)}
    check(backend, body, {"ids": np.array([[3, 49, 0, 41, 7], [1, 1, 2, 30, 9]])}, weights)


def test_integers_and_indices(backend):
    body = """
        y_best = ArgMax<axis = 1>(x)
        y_sum = Add(n, n)
        y_large = Greater(y_sum, n)
        y_joined = Concat<axis = 0>(x, x)
    """
    check(backend, body, {"x": noise(3, 41), "n": np.arange(-4, 5, dtype=np.int32)})
