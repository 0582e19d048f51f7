"""Operators that run on the host: their results, and that they are reported."""

import numpy as np
import onnx.parser
import pytest

import glinfer
from glinfer._numpy_backend import HostTensor
from glinfer.errors import ModelError, UnsupportedError
from support.models import assert_close, check, make_model, noise, onnxruntime_run

f32, i64 = np.float32, np.int64


def strings(*rows):
    return np.array(rows, object)


def session_of(body, feeds, constants=None, **options):
    return glinfer.InferenceSession(make_model(body, feeds, constants), **{"backend": "numpy", **options})


def test_a_host_node_is_reported_or_refused(backend):
    body, feeds = "r = Relu(x) n = Unique(r) y = Add(n, n)", {"x": f32([[1, -1], [0, 2]])}
    with session_of(body, feeds, backend=backend) as session:
        assert session.run(None, feeds)[0].tolist() == [0, 2, 4]
        assert session.host_nodes == {"Unique 'n'": "the size of its result depends on its data"}
    with pytest.raises(UnsupportedError, match="Unique 'n'"):
        check(backend, body, feeds)


def test_folding_a_host_node_is_not_fallback(backend):
    check(backend, "n = NonZero(mask) y = Gather(x, n)", {"x": noise(3)}, {"mask": [True, False, True]})


def test_float64_is_exact_and_reported(backend):
    feeds = {"x": np.array([1 + 2.0**-40, 3])}
    with session_of("d = Sub(x, one) y = Cast<to=1>(d)", feeds, {"one": 1.0}, backend=backend) as session:
        assert session.run(None, feeds)[0].tolist() == [2.0**-40, 2]
        assert ("Sub 'd'" in session.host_nodes) == (backend != "numpy")


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize("most", [7, 1000])
def test_non_max_suppression_of_many_boxes(centered, most):
    boxes = np.abs(noise(2, 600, 4)) + f32(0.1)
    feeds = {"boxes": boxes, "scores": noise(2, 3, 600)}
    body = f"y = NonMaxSuppression<center_point_box={centered}>(boxes, scores, most, overlap, least)"
    check("numpy", body, feeds, {"most": [most], "overlap": f32([0.4]), "least": f32([-1])}, host_fallback=True)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y, y_first, y_inverse, y_counts = Unique<sorted=0, axis=-1>(x)", f32([[3, 1, 3, 2], [0, 1, 0, 5]])),
        ("y, y_first, y_inverse, y_counts = Unique<sorted=0>(x)", strings(["b", "a"], ["b", "c"])),
        ("c = Constant<value = bool[2] {0, 1}>() y = Compress<axis=-1>(x, c)", noise(2, 3)),
        ("y = NonZero(x)", np.zeros((2, 0), f32)),
        ("y = Det(x)", noise(2, 4, 4)),
        ('y = StringNormalizer<stopwords=["A"], locale="C.UTF-8">(x)', strings("a", "a café", "B")),
        ("y, y_counts = StringSplit(x)", np.array(" a  b", object)),
        ('y, y_counts = StringSplit<delimiter="-", maxsplit=2>(x)', strings("a--b-c", "", "d")),
        (r'y = RegexFullMatch<pattern="\\w+">(x)', strings("cafe", "café", "")),
        (
            'y = com.microsoft.Tokenizer<mark=1, mincharnum=2, pad_value="#", separators=[" ", ";+"]>(x)',
            strings("one two;;a three", "four"),
        ),
        (
            """y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1,
                ngram_counts=[0, 2], ngram_indexes=[0, 1, 2], pool_int64s=[1, 2, 1, 2], weights=[0.5, 2.0, 3.0]>(x)""",
            i64([[1, 1, 2, 3], [2, 1, 3, 3]]),
        ),
    ],
)
def test_selection_and_text(body, x):
    check("numpy", body, {"x": x}, opset=20, host_fallback=True)


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormal<seed=3.0, shape=[1, 4000], mean=2.0, scale=3.0>()", 2, 3),
        ("y = RandomNormalLike<seed=3.0>(x)", 0, 1),
        ("y = RandomUniform<seed=3.0, shape=[1, 4000], low=2.0, high=8.0>()", 5, 3**0.5),
        ("y = RandomUniformLike<seed=3.0, dtype=10>(x)", 0.5, 12**-0.5),
        ("y = Bernoulli<seed=3.0>(x)", 0.2, 0.4),
        ("y = Multinomial<seed=3.0, sample_size=4000>(logits)", 0.4, 0.8),
        ("y = Dropout<seed=3>(x, ratio, training)", 0.2, 0.1),
    ],
)
def test_a_seed_fixes_a_series_of_draws(body, mean, deviation):
    feeds = {"x": np.full((1, 4000), 0.2, f32)}
    constants = {"logits": f32([[np.log(4), -np.inf, 0]]), "ratio": f32(0.2), "training": True}
    one, other = (session_of(body, feeds, constants) for _ in range(2))
    first, second = (one.run(None, feeds)[0] for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.array_equal(other.run(None, feeds)[0], first)
    assert first.shape == (1, 4000)
    assert first.mean(dtype=float) == pytest.approx(mean, abs=0.06 * deviation)
    assert first.std(dtype=float) == pytest.approx(deviation, rel=0.06)


def test_random_like_does_not_read_its_input_back(monkeypatch):
    feeds = {"x": noise(10, 10)}
    session = session_of("r = Relu(x) y = RandomNormalLike(r)", feeds)
    monkeypatch.setattr(HostTensor, "numpy", lambda _: pytest.fail("it was read back"))
    assert session.run(None, feeds)[0].shape == (10, 10)


TREES = """nodes_treeids=[0, 0, 0, 0, 0, 1, 1, 1], nodes_nodeids=[0, 1, 2, 3, 4, 0, 1, 2],
    nodes_modes=["BRANCH_LEQ", "BRANCH_GT", "LEAF", "LEAF", "LEAF", "BRANCH_LT", "LEAF", "LEAF"],
    nodes_featureids=[0, 1, 0, 0, 0, 2, 0, 0], nodes_values=[0.1, -0.3, 0.0, 0.0, 0.0, 0.2, 0.0, 0.0],
    nodes_truenodeids=[1, 3, 0, 0, 0, 2, 0, 0], nodes_falsenodeids=[2, 4, 0, 0, 0, 1, 0, 0],
    nodes_missing_value_tracks_true=[1, 0, 0, 0, 0, 0, 0, 0]"""
SUPPORT = f"support_vectors={noise(4, 3).ravel().tolist()}, kernel_params=[0.5, 0.2, 2.0]"
THREE_WAY = f"""{SUPPORT}, classlabels_strings=["a", "b", "c"], vectors_per_class=[1, 2, 1], rho=[0.1, -0.2, 0.3],
    coefficients={noise(8).tolist()}"""
EXAMPLES, WITH_GAPS = noise(40, 3), np.where(noise(40, 3, seed=1) > 1, f32("nan"), noise(40, 3))


def forest(vote, ids, weights="0.1, 0.45, 0.2, 0.35, 0.02"):
    leaves = f"{vote}_treeids=[0, 0, 0, 1, 1], {vote}_nodeids=[2, 3, 4, 1, 2]"
    return f"{TREES}, {leaves}, {vote}_ids={ids}, {vote}_weights=[{weights}]"


@pytest.mark.parametrize(
    ("operator", "attributes", "x"),
    [
        *(
            ("TreeEnsembleRegressor", f"{forest('target', [0, 1, 0, 0, 1])}, n_targets=2, {more}", WITH_GAPS)
            for more in (f'aggregate_function="{name}"' for name in ("AVERAGE", "MIN", "MAX"))
        ),
        ("TreeEnsembleRegressor", f"{forest('target', [0] * 5)}, n_targets=1, base_values=[2.0]", EXAMPLES),
        ("TreeEnsembleClassifier", f"{forest('class', [0] * 5)}, classlabels_int64s=[0, 1]", WITH_GAPS),
        (
            "TreeEnsembleClassifier",
            f"""{forest("class", [0] * 5, "-1.0, 0.5, 2.0, -0.7, 0.3")}, classlabels_strings=["no", "yes"],
                base_values=[0.1], post_transform="LOGISTIC" """,
            EXAMPLES,
        ),
        (
            "TreeEnsembleClassifier",
            f'{forest("class", [0, 1, 2, 1, 0])}, classlabels_int64s=[4, 5, 6], post_transform="SOFTMAX_ZERO"',
            EXAMPLES,
        ),
        ("SVMClassifier", f'{THREE_WAY}, kernel_type="POLY"', EXAMPLES),
        (
            "SVMClassifier",
            f'{THREE_WAY}, kernel_type="RBF", prob_a=[-2.0, -1.0, -3.0], prob_b=[0.1, 0.0, 0.2]',
            EXAMPLES,
        ),
        (
            "SVMRegressor",
            f'{SUPPORT}, kernel_type="SIGMOID", n_supports=4, coefficients={noise(4).tolist()}, rho=[0.1]',
            EXAMPLES,
        ),
        (
            "LinearClassifier",
            f"coefficients={noise(6).tolist()}, intercepts=[0.1, 0.2], classlabels_ints=[3, 4], "
            'post_transform="SOFTMAX"',
            EXAMPLES,
        ),
        ("LinearClassifier", "coefficients=[1.0, -2.0, 0.5], intercepts=[0.1], classlabels_ints=[3, 4]", EXAMPLES),
        ("LinearRegressor", f"coefficients={noise(6).tolist()}, intercepts=[0.1, 0.2], targets=2", EXAMPLES),
        ("Scaler", "offset=[0.5], scale=[0.3]", i64([[1, 2, 3]])),
        *(("Normalizer", f'norm="{norm}"', f32([[1, -4, 2], [0, 0, 0]])) for norm in ("MAX", "L1", "L2")),
        ("Imputer", "imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=0.0", f32([[0, 5, 0]])),
        ("OneHotEncoder", "cats_int64s=[4, 2]", i64([[2, 3], [4, 4]])),
        ("FeatureVectorizer", "inputdimensions=[4]", i64([[2, 3], [4, 4]])),
        ("CategoryMapper", 'cats_int64s=[4, 2], cats_strings=["a", "b"], default_int64=9', strings("b", "z")),
        ("LabelEncoder", 'classes_strings=["a", "b"], default_string="?"', i64([1, 5])),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalnum() else "",
)
def test_classical_models(operator, attributes, x):
    outputs = "y, y_scores" if operator.endswith("Classifier") else "y"
    check("numpy", f"{outputs} = ai.onnx.ml.{operator}<{attributes}>(x)", {"x": x}, host_fallback=True)


def test_a_tree_with_a_cycle_is_refused():
    attributes = forest("target", [0] * 5).replace("nodes_falsenodeids=[2,", "nodes_falsenodeids=[0,")
    with pytest.raises(ModelError, match="cycle"):
        check("numpy", f"y = ai.onnx.ml.TreeEnsembleRegressor<{attributes}>(x)", {"x": EXAMPLES}, host_fallback=True)


def test_maps_go_in_and_come_out():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
        test (map(string, float) named, map(int64, float) numbered) => (seq(map(int64, float)) y, float[1, 4] dense) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b", "c"]>(named)
            negated = Neg(row)
            y = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 8, 9]>(negated)
            dense = ai.onnx.ml.CastMap<map_form="SPARSE", max_map=4, cast_to="TO_FLOAT">(numbered)
        }""")
    feeds = {"named": {"c": 0.1, "a": 2.0, "other": 5.0}, "numbered": {2: 0.5, 0: 1.5}}
    got, want = glinfer.InferenceSession(model, backend="numpy").run(None, feeds), onnxruntime_run(model, feeds)
    assert got[0] == want[0]
    assert_close(got[1:], want[1:])


def plans_over_lengths(session, want):
    for length in range(5, 15):
        assert_close(session.run(None, {"x": noise(length)}), [want(noise(length))])
    return session._context.plans_made


def test_a_host_node_that_follows_sizes_does_not_plan_each_length():
    body = "n = Shape(x) ones = ConstantOfShape<value = int32[1] {1}>(n) all = NonZero(ones) y = Gather(x, all)"
    inputs = {"x": (f32, ["n"])}
    assert plans_over_lengths(session_of(body, inputs), lambda x: x[None]) <= 4
    assert plans_over_lengths(session_of(body, inputs, host_fallback=False), lambda x: x[None]) == 10


def test_float64_arithmetic_on_sizes_is_not_fallback(backend):
    sizes = "n = Shape(x) wide = Cast<to=11>(n) part = Mul(wide, half)"
    given = {"x": (f32, ["n"])}, {"half": 0.5, "start": [0]}
    options = {"backend": backend, "host_fallback": False}
    with session_of(f"{sizes} end = Cast<to=7>(part) y = Slice(x, start, end)", *given, **options) as session:
        assert plans_over_lengths(session, lambda x: x[: len(x) // 2]) <= 3
    with session_of(f"{sizes} narrow = Cast<to=1>(part) y = Mul(x, narrow)", *given, **options) as session:
        for length in (5, 6, 7):
            assert_close(session.run(None, {"x": noise(length)}), [noise(length) * (length / 2)])
