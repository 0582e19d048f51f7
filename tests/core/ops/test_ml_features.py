"""The feature operators of ai.onnx.ml, and TreeEnsemble."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import glinfer
from glinfer.errors import InputError
from support.models import assert_close, make_model, noise, onnxruntime_run

f32, i64 = np.float32, np.int64
WORDS = np.array([["b", "c"], ["a", "b"]], object)


def run(model, feeds):
    return glinfer.InferenceSession(model, "numpy").run(None, feeds)


@pytest.mark.parametrize(
    ("node", "x"),
    [
        ("OneHotEncoder<cats_int64s=[3, -1, 0, 1]>(x)", f32([1.5, -1.9, -0.5, 3, 7])),
        ("OneHotEncoder<cats_int64s=[3, 1], zeros=0>(x)", np.float64([[[1.2], [3.9]]])),
        ("OneHotEncoder<cats_int64s=[1, 2, 1]>(x)", i64([[1, 2, 5]])),
        ("OneHotEncoder<cats_int64s=[1, 2]>(x)", np.array(2)),
        ('OneHotEncoder<cats_strings=["b", "a"]>(x)', WORDS),
        ("Binarizer<threshold=0.5>(x)", f32([[0.5, 0.6, -1]])),
        ("Binarizer(x)", f32([0, 0.1])),
        ("Imputer<imputed_value_floats=[7.0, 8.0], replaced_value_float=nan>(x)", f32([[np.nan, 1], [2, np.nan]])),
        ("Imputer<imputed_value_floats=[7.0], replaced_value_float=0.1>(x)", f32([0.1, 1])),
        ("Imputer<imputed_value_int64s=[7, 8], replaced_value_int64=-1>(x)", i64([[-1, 0], [3, -1]])),
        ("ArrayFeatureExtractor(x, i)", noise(3)),
        ("ArrayFeatureExtractor(x, i)", noise(2, 2, 3)),
        ("ArrayFeatureExtractor(x, i)", WORDS),
    ],
)
def test_features_agree_with_onnxruntime(node, x):
    model = make_model(f"y = ai.onnx.ml.{node}", {"x": x}, {"i": [[1], [0], [1]]})
    assert_close(run(model, {"x": x}), onnxruntime_run(model, {"x": x}))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("OneHotEncoder<cats_int64s=[1], zeros=0>(x)", "5 is not one of its categories"),
        ("ArrayFeatureExtractor(x, x)", "the index 5 is out of range"),
    ],
)
def test_a_feature_that_is_not_there_is_an_error(node, message):
    feeds = {"x": i64([1, 5])}
    with pytest.raises(InputError, match=message):
        run(make_model(f"y = ai.onnx.ml.{node}", feeds), feeds)


def forest(x, **attributes):
    """Four trees, with every mode of a node. Each has a root, a node where that holds, and three leaves."""
    tensors = {
        "nodes_modes": np.uint8([0, 6, 1, 2, 6, 3, 4, 5]),
        "nodes_splits": np.array([1, 0, 2, 1, 0, 0, 1, 2], x.dtype),
        "membership_values": np.array([0, 2, np.nan, 1, 2, np.nan], x.dtype),
        "leaf_weights": np.linspace(0.24, 0.02, 12).astype(x.dtype),
    }
    node = helper.make_node(
        "TreeEnsemble",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=3,
        tree_roots=[0, 2, 4, 6],
        nodes_featureids=[0, 1] * 4,
        nodes_missing_value_tracks_true=[1, 0, 0, 1, 1, 0, 0, 1],
        nodes_trueleafs=[0, 1] * 4,
        nodes_truenodeids=[n for tree in range(4) for n in (2 * tree + 1, 3 * tree)],
        nodes_falseleafs=[1] * 8,
        nodes_falsenodeids=[n for tree in range(4) for n in (3 * tree + 1, 3 * tree + 2)],
        leaf_targetids=[0, 1, 2, 1, 0, 0, 2, 2, 1, 0, 1, 1],
        **{name: numpy_helper.from_array(value) for name, value in tensors.items()},
        **attributes,
    )
    model = make_model("y = ai.onnx.ml.Binarizer(x)", {"x": x})
    model.graph.node[0].CopyFrom(node)
    model.opset_import[1].version = 5
    return model


@pytest.mark.parametrize("dtype", [f32, np.float64])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 0), (1, 3)])
def test_a_tree_ensemble_agrees_with_onnxruntime(aggregate, transform, dtype):
    x = np.array([[a, b] for a in (0, 1, 2, np.nan) for b in (0, 1, 2, np.nan)], dtype)
    model = forest(x, aggregate_function=aggregate, post_transform=transform)
    assert_close(run(model, {"x": x}), onnxruntime_run(model, {"x": x}))


def test_the_transforms_of_a_tree_ensemble_have_onnxs_numbers():
    """onnxruntime swaps SOFTMAX and LOGISTIC."""
    x = f32([[0, 1], [2, 2]])
    raw, softmax, logistic = (run(forest(x, post_transform=number), {"x": x})[0] for number in range(3))
    assert_close([softmax, logistic], [np.exp(raw) / np.exp(raw).sum(1, keepdims=True), 1 / (1 + np.exp(-raw))])
