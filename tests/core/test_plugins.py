"""Plugins: what a broken one does to the rest, adding and blocking, and `glinfer.testing`."""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import glinfer
from glinfer import _registry, ir
from glinfer import tensor as T
from glinfer.errors import PluginError, UnsupportedError
from glinfer.hooks import Pass
from glinfer.testing import check_operator
from support.models import make_model, noise

X = noise(2, 3)
SHIFT = make_model("y = com.acme.Shift(x)", {"x": X})
RELU = make_model("y = Relu(x)", {"x": X})


@glinfer.op("Shift", domain="com.acme")
def shift(x: T.Tensor, *, by: float = 1.0) -> T.Tensor:
    return x + by


def run(model, **options):
    return glinfer.InferenceSession(model, "numpy", **options).run(None, {"x": X})[0]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin from its source, as a distribution with an entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(f"import glinfer\nfrom glinfer import hookimpl, op\n{source}")
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}-dist\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[glinfer]\n{name} = {name}\n")
        names.append(name)
        _registry.installed.cache_clear()

    yield install
    _registry.installed.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


def hook(name, result):
    return f"@hookimpl\ndef {name}():\n    return {result}\n"


GOOD = hook("glinfer_ops", "[op('Shift', domain='com.acme')(lambda x: x + 1.0)]")
BROKEN = {
    "ModuleNotFoundError.*not_there": "import not_there",
    "SyntaxError": "def",
    "SystemExit": "raise SystemExit(1)",
    "implements no hook": "",
    "no hook glinfer_opps": hook("glinfer_opps", "[]"),
    "glinfer_ops is not marked": "def glinfer_ops(): return []",
    "registry": "@hookimpl\ndef glinfer_ops(registry): return []",
    "glinfer_kernels raised ZeroDivisionError": hook("glinfer_kernels", "1 / 0"),
    "glinfer_passes raised ZeroDivisionError": hook("glinfer_passes", "(1 / 0 for _ in 'a')"),
    "returned NoneType, not a list of Backend": hook("glinfer_backends", "None"),
    "a list with function in it, not Operator": hook("glinfer_ops", "[lambda x: x]"),
    "not Kind or Strategy": hook("glinfer_layouts", "[3]"),
    "a list with str in it, not Command": hook("glinfer_commands", "['hello']"),
    "Relu is already operators's: say overrides=True": hook("glinfer_ops", "[op('Relu', since=18)(lambda x: -x)]"),
    "backend numpy is already numpy's": "from glinfer.backend import Backend\n"
    + hook("glinfer_backends", "[Backend('numpy', list, print)]"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_plugin_is_named_and_the_rest_work(install, cause, caplog):
    install("acme_bad", BROKEN[cause])
    install("acme_good", GOOD)
    np.testing.assert_array_equal(run(SHIFT), X + 1)
    np.testing.assert_array_equal(run(RELU), np.maximum(X, 0))
    failures = glinfer.InferenceSession(RELU, "numpy").plugin_failures
    assert "acme_bad" in failures and "acme_good" not in failures
    assert "acme_bad" in caplog.text
    with pytest.raises(UnsupportedError, match=f"Missing.*acme_bad is broken: .*{cause}"):
        run(make_model("y = com.acme.Missing(x)", {"x": X}))


def test_the_plugins_of_this_project_are_sound():
    assert _registry.Registry().failures == {}


def test_a_plugin_lists_what_it_adds(install):
    install("acme_good", GOOD)
    (plugin,) = [plugin for plugin in _registry.installed().plugins if plugin.name == "acme_good"]
    assert plugin.origin == "acme_good-dist"
    assert [item.name for name in _registry.HOOKS for item in plugin.adds(name)] == ["Shift"]


def test_blocking_is_for_one_session(install):
    install("acme_good", GOOD)
    with pytest.raises(UnsupportedError, match="Shift"):
        run(SHIFT, block_plugins=["acme_good"])
    np.testing.assert_array_equal(run(SHIFT), X + 1)
    assert "acme_good" not in glinfer.InferenceSession(SHIFT, "numpy", plugins=["acme_good"]).plugin_failures


def test_adding_is_for_one_session():
    for plugin in (shift, SimpleNamespace(glinfer_ops=glinfer.hookimpl(lambda: [shift]))):
        np.testing.assert_array_equal(run(SHIFT, plugins=[plugin]), X + 1)
    with pytest.raises(UnsupportedError, match="Shift"):
        run(SHIFT)


@pytest.mark.parametrize("kind", ["lowering", "host"])
def test_an_override_replaces_a_built_in(kind):
    negate = glinfer.op("Relu", kind=kind, overrides=True)(lambda x: -x)
    np.testing.assert_array_equal(run(RELU, plugins=[negate]), -X)
    np.testing.assert_array_equal(run(RELU), np.maximum(X, 0))


def test_added_plugins_travel_in_a_pickle(install):
    install("acme_good", GOOD)
    for plugin in (shift, __import__("acme_good")):
        session = glinfer.InferenceSession(SHIFT, "numpy", plugins=[plugin], block_plugins=["acme_good"])
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0], X + 1)


def test_op_without_a_name_is_explained():
    with pytest.raises(PluginError, match="takes the name"):
        glinfer.op(np.negative)


def test_commands_are_gathered_without_the_heavy_imports():
    script = "import sys; from glinfer._registry import installed; installed().commands; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "onnx", "glinfer._ops", "moderngl", "wgpu", "OpenGL"}.intersection(loaded)


def test_check_operator_passes_a_right_operator(backend):
    assert check_operator(shift, lambda x, by: x + by, X, attributes={"by": 2.5}, backends=[backend]) == [backend]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x + 1.01, "Not equal"),
        (lambda x: (x + 1).astype(float), "not float64"),
        (lambda x: x.T, r"not.*3, 2"),
    ],
)
def test_check_operator_fails_a_wrong_one(reference, message):
    with pytest.raises(AssertionError, match=f"(?s)on numpy: .*{message}"):
        check_operator(shift, reference, X, backends=["numpy"])


def test_check_operator_finds_the_backends_and_installed_operators(install):
    source = f"operator = op('Twice', domain='com.acme')(lambda x: x * 2.0)\n{hook('glinfer_ops', '[operator]')}"
    install("acme_twice", source)
    assert "numpy" in check_operator(__import__("acme_twice").operator, lambda x: 2 * x, X)


def test_an_operator_may_count_from_the_end_and_use_arrays(backend):
    scale = np.float32([1, 2, 3])
    last = glinfer.op("Last", domain="com.acme")(lambda x: scale * T.map(x.shape, lambda row, _: x[row, -1]))
    check_operator(last, lambda x: scale * x[:, -1:], X, backends=[backend])


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x[:, 1:], "T.narrow"),
        (lambda x: x if x > 0 else -x, "T.where"),
        (lambda x: T.reduce_axes("sum", x, [0]), "add, mul, min or max"),
        (lambda x: x[0, 0], "gave Expr, not a tensor"),
    ],
)
def test_a_mistake_in_an_operator_is_explained(function, advice):
    with pytest.raises(glinfer.GlinferError, match=f"Shift 'y'.*{advice}"):
        run(SHIFT, plugins=[glinfer.op("Shift", domain="com.acme")(function)])


def test_a_pass_that_raises_is_named():
    def broken_pass(outputs):
        np.zeros(2).reshape(3)

    plugin = SimpleNamespace(glinfer_passes=glinfer.hookimpl(lambda: [Pass("broken", broken_pass)]))
    with pytest.raises(glinfer.GlinferError, match=r"in test_plugins\..*broken_pass: ValueError"):
        run(RELU, plugins=[plugin])


@dataclass(frozen=True, eq=False)
class Scaled(ir.Primitive):
    x: T.Tensor
    table: object

    def expand(self):
        return self.x * T.constant(np.asarray(getattr(self.table, "array", self.table)))


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: SimpleNamespace(array=array)], ids=["array", "object"])
def test_folded_primitives_differ_by_fields_that_their_repr_hides(backend, wrap):
    @glinfer.op("Pick", domain="com.acme")
    def pick(x: T.Tensor, *, at: int) -> T.Tensor:
        return T.Tensor(x.shape, x.dtype, Scaled(x, wrap(np.float32(np.arange(2000) == at))))

    body = "a = com.acme.Pick<at=500>(w) b = com.acme.Pick<at=600>(w) y1 = Mul(x, a) y2 = Mul(x, b)"
    feeds = {"x": np.ones(2000, np.float32)}
    with glinfer.InferenceSession(make_model(body, feeds, {"w": feeds["x"]}), backend, plugins=[pick]) as session:
        assert [y.argmax() for y in session.run(None, feeds)] == [500, 600]
