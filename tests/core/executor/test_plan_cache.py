"""Plans that one session keeps on disk for the next. A stale or damaged one must never be taken."""

import logging
import os
import shutil
import subprocess
import sys
import zlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest

import glinfer
from glinfer import diagnostics
from glinfer import tensor as T
from glinfer._executor import plan_cache, stages
from glinfer.hooks import Pass
from glinfer.program import evaluator, from_json
from support.fragment_plans import IMAGE, NETWORK, WEIGHTS
from support.models import assert_close, make_model, noise, onnxruntime_run

pytest.importorskip("glinfer_wgpu_gl")
from glinfer.backend import cache as _cache
from glinfer_wgpu_gl._runtime.autotuning import Autotuner

X, W = noise(40, 64), noise(64, 48)
OPEN_ROWS = {"x": ("float32", ["n", 64])}
PRODUCT = make_model("t = Transpose(w) y = Gemm<transB=1>(x, t)", OPEN_ROWS, {"w": W})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(stages, "_FEWEST_CACHED", 1)
    return tmp_path / "cache" / "plans"


def start(model, *runs, outputs=None, **options):
    """The results of a new session's runs, and how many stages it had to plan."""
    with (
        mock.patch.object(stages.Stages, "_planned", autospec=True, side_effect=stages.Stages._planned) as drafts,
        glinfer.InferenceSession(model, **options) as session,
    ):
        results = [session.run(outputs, feeds) for feeds in runs]
        planned = sum(call.args[0]._cache is not None for call in drafts.call_args_list)
        return SimpleNamespace(results=results, planned=planned, held=session._context.device.memory()[0])


def assert_planned_once(model, *runs, **options):
    first, second = start(model, *runs, **options), start(model, *runs, **options)
    assert first.planned and not second.planned
    for feeds, before, after in zip(runs, first.results, second.results, strict=True):
        assert_close(after, before, 0)
        assert_close(after, onnxruntime_run(model, feeds))


BRANCHES = """y = If(c) <
    then_branch = a () => (float[] p) { p = MatMul(x, w) }, else_branch = b () => (float[] q) { q = Neg(x) }>"""
NBITS = "y = com.microsoft.MatMulNBits<K=64, N=160, bits=4, block_size=32>(x, codes, scales)"
CODES = np.random.default_rng(0).integers(0, 256, (160, 2, 16), np.uint8)
MODELS = {
    "network": (NETWORK, IMAGE, WEIGHTS),
    "folded weights": ("t = Transpose(w) s = Sin(t) y = MatMul(x, s)", {"x": X}, {"w": noise(96, 64)}),
    "4-bit weights": (NBITS, {"x": X}, {"codes": CODES, "scales": noise(320)}),
    "results of the host": ("y = Shape(x) y1 = Identity(x) y2 = Neg(w) y3 = Abs(x)", {"x": X}, {"w": noise(90, 90)}),
    "strings": ("y = Identity(s) y1 = Neg(x)", {"x": X}, {"s": np.array(["é", ""], object)}),
    "a host node between": ("p = Relu(x) n = Unique(p) y = Add(n, n)", {"x": X}, {}),
    "a size that is read back": ("p = Relu(x) n = NonZero(p) y = Add(n, n)", {"x": X}, {}),
    "a shape that is fed": ("r = Reshape(x, s) y = Softmax(r)", {"x": X, "s": np.int64([80, 32])}, {}),
    "a branch": (BRANCHES, {"x": X, "c": np.array(True)}, {"w": W}),
    "float64, folded": ("s = Sqrt(d) f = Cast<to=1>(s) y = Mul(x, f)", {"x": X}, {"d": np.arange(64.0)}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_second_start_plans_nothing(backend, name):
    if backend == "numpy":
        pytest.skip("numpy has no Programs to keep")
    body, feeds, constants = MODELS[name]
    assert_planned_once(make_model(body, feeds, constants), feeds, backend=backend)


def test_the_fragment_backends_keep_plans_with_symbols(fragment_backend):
    assert_planned_once(PRODUCT, {"x": X}, {"x": noise(21, 64)}, {"x": noise(23, 64)}, backend=fragment_backend)


def test_plans_with_symbols_are_kept_and_serve_other_sizes(compute_backend):
    assert_planned_once(PRODUCT, {"x": X}, {"x": noise(21, 64)}, backend=compute_backend)
    later = start(PRODUCT, {"x": X}, *({"x": noise(n, 64)} for n in (27, 100, 9)), backend=compute_backend)
    assert not later.planned
    assert_close([y for (y,) in later.results], [noise(n, 64) @ W for n in (40, 27, 100, 9)])


def test_a_constant_that_was_folded_from_symbols_is_kept(compute_backend):
    body = "n = Shape(x) wide = Cast<to=11>(n) root = Sqrt(wide) narrow = Cast<to=1>(root) y = Mul(x, narrow)"
    model = make_model(body, {"x": ("float32", ["n"])})
    assert_planned_once(model, {"x": noise(5)}, {"x": noise(9)}, backend=compute_backend, host_fallback=False)


def test_a_first_run_takes_the_stored_plan_for_any_size_and_gives_the_same_bits(compute_backend, folder):
    options = {"backend": compute_backend, "limits": {"cores": 132}}
    runs = [{"x": noise(n, 64)} for n in (1, 21, 700)]
    alone = []
    for feeds in runs:
        alone += start(PRODUCT, feeds, **options).results
        shutil.rmtree(folder)
    start(PRODUCT, {"x": X}, {"x": noise(2, 64)}, **options)
    for feeds, want in zip(runs, alone, strict=True):
        later = start(PRODUCT, feeds, **options)
        assert not later.planned
        assert_close(later.results[0], want, 0)


def test_a_new_plan_shares_its_weights_with_one_from_disk(compute_backend):
    weights = noise(256, 256, 3, 3)
    model = make_model("y = Conv(x, w)", {"x": ("float32", ["n", 256, 3, 3])}, {"w": weights})
    runs = [{"x": noise(n, 256, 3, 3)} for n in (1, 20)]
    start(model, runs[0], backend=compute_backend)
    second = start(model, *runs, backend=compute_backend)
    assert second.planned == 1 and second.held < 1.5 * weights.nbytes


@pytest.mark.parametrize("name", ["a shape that is fed", "a branch"])
def test_a_value_that_decided_the_plan_is_checked(compute_backend, name):
    body, feeds, constants = MODELS[name]
    model = make_model(body, feeds, constants)
    other = feeds | ({"s": np.int64([32, 80])} if "s" in feeds else {"c": np.array(False)})
    for given in (feeds, other, feeds):
        assert_close(start(model, given, backend=compute_backend).results[0], onnxruntime_run(model, given))


def test_indices_are_still_checked(compute_backend):
    model = make_model("j = Neg(i) y = Gather(w, j)", {"i": np.int64([-1, -2])}, {"w": W})
    start(model, {"i": np.int64([-1, -2])}, backend=compute_backend)
    with mock.patch.object(stages.Stages, "_planned"), pytest.raises(glinfer.GlinferError, match=r"Gather 'y'.*64"):
        glinfer.InferenceSession(model, compute_backend).run(None, {"i": np.int64([-1, -64])})


@pytest.mark.parametrize("external", [False, True])
def test_a_weight_that_decided_the_plan_is_checked_whatever_its_file_says(compute_backend, tmp_path, external):
    for last in (3, 7):  # an element of a large tensor, which planning reads
        table = np.append(np.zeros(20_000, np.int64), last)
        body = "n = Gather(table, at) y = Tile(x, n)"
        model = make_model(body, {"x": X[0]}, {"table": table, "at": np.int64([-1])})
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="weights")
        for path in tmp_path.iterdir():
            os.utime(path, (1, 1))
        (result,) = start(tmp_path / "m.onnx", {"x": X[0]}, backend=compute_backend).results
        assert_close(result, [np.tile(X[0], last)])


@pytest.mark.parametrize(
    "options",
    [{"precision": "float16"}, {"limits": {"binding_bytes": 4096}}, {"block_plugins": ["passes"]}, {"outputs": ["y1"]}],
    ids=lambda options: min(options),
)
def test_other_settings_have_their_own_plans(compute_backend, options):
    model = make_model("y = MatMul(x, w) y1 = Relu(y)", OPEN_ROWS, {"w": W})
    settings = [{}, options, {}, options]
    assert [start(model, {"x": X}, backend=compute_backend, **one).planned for one in settings] == [1, 1, 0, 0]


def test_a_plan_from_before_tuning_or_from_other_code_is_not_taken(compute_backend, monkeypatch):
    start(PRODUCT, {"x": X}, backend=compute_backend)
    with mock.patch.object(Autotuner, "_read", lambda _: {"1 40 48 64": [[32, 32, 4, 8, 8, 1, 1], 1e-6]}):
        assert start(PRODUCT, {"x": X}, backend=compute_backend).planned
    monkeypatch.setattr(plan_cache, "_first_source_digest", lambda _: "another")
    assert start(PRODUCT, {"x": X}, backend=compute_backend).planned


def test_a_process_whose_source_has_changed_under_it_keeps_nothing(compute_backend, folder, monkeypatch):
    monkeypatch.setattr(plan_cache, "_source_digest", lambda _: "of the new source")
    start(PRODUCT, {"x": X}, backend=compute_backend)
    assert not folder.exists()


def test_the_nodes_of_a_branch_count(compute_backend, monkeypatch):
    monkeypatch.setattr(stages, "_FEWEST_CACHED", 3)
    body, feeds, constants = MODELS["a branch"]
    assert_planned_once(make_model(body, feeds, constants), feeds, backend=compute_backend)


@pytest.mark.parametrize("rows", [8, 100])
def test_a_constant_that_passes_between_plans_adds_no_files(compute_backend, folder, rows):
    body = "t = Transpose(w) p = MatMul(x, t) n = NonZero(p) c = Cast<to=1>(n) s = ReduceMax(c) y = Mul(t, s)"
    model, files = make_model(body, {"x": X}, {"w": noise(rows, 64)}), []
    for _ in range(2):
        assert_close(start(model, {"x": X}, backend=compute_backend).results[0], onnxruntime_run(model, {"x": X}))
        files.append(set(folder.iterdir()))
    assert files[0] == files[1]


def test_a_strangers_code_runs_at_every_start(compute_backend):
    factors, passes = [2.0, 3.0], []

    @glinfer.op("Scale", domain="com.acme")
    def scale(x: T.Tensor) -> T.Tensor:
        return x * factors.pop(0)

    model = make_model("y = com.acme.Scale(x)", {"x": X})
    for factor in (2, 3):
        assert_close(start(model, {"x": X}, backend=compute_backend, plugins=[scale]).results[0], [X * factor])
    assert_planned_once(PRODUCT, {"x": X}, backend=compute_backend, plugins=[scale])  # which has no part in this one
    plugin = SimpleNamespace(glinfer_passes=glinfer.hookimpl(lambda: [Pass("count", passes.append)]))
    start(PRODUCT, {"x": X}, backend=compute_backend, plugins=[plugin])
    assert len(passes) == 1


def test_the_log_level_is_no_part_of_the_key_and_each_start_warns(compute_backend, caplog):
    feeds, planned = {"x": noise(1, 1, 5)}, []
    pool = "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    for level in (logging.ERROR, logging.WARNING, logging.WARNING):
        with caplog.at_level(level, "glinfer"):
            planned.append(start(make_model(pool, feeds, opset=22), feeds, backend=compute_backend).planned)
    assert planned == [1, 0, 0] and caplog.text.count("whole window") == 2


def test_diagnostics_see_whole_steps(compute_backend):
    start(PRODUCT, {"x": X}, backend=compute_backend)
    assert (
        sum(k.flops for k in diagnostics.profile(PRODUCT, {"x": X}, backend=compute_backend).kernels) == 2 * 40 * W.size
    )


def test_a_damaged_plan_is_made_again(compute_backend, folder):
    start(PRODUCT, {"x": X}, backend=compute_backend)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        path.write_bytes(damaged)
        assert_planned_once(PRODUCT, {"x": X}, backend=compute_backend)


def test_a_folder_that_cannot_be_written_only_costs_time(compute_backend, folder):
    folder.parent.write_text("a file")
    for _ in range(2):
        assert_close(start(PRODUCT, {"x": X}, backend=compute_backend).results[0], [X @ W])


@pytest.mark.parametrize("text", ['[1, {"is": "os.mkdir", "path": "made"}]', "[0, null]", "not JSON"])
def test_a_file_of_another_version_or_with_other_classes_is_not_taken(compute_backend, text, monkeypatch):
    with pytest.raises(ValueError):
        from_json(text)
    entry = zlib.compress(f"{text}\n{text}".encode())
    monkeypatch.setattr(_cache.DiskCache, "read", lambda own, _: entry if own.folder.name == "plans" else None)
    assert_close(start(PRODUCT, {"x": X}, backend=compute_backend).results[0], [X @ W])


@pytest.mark.parametrize("formula", [("print(1)", 1, 2), ("symbol", "print(1)"), ("+", "print(1)", 1)])
def test_a_formula_from_a_file_is_never_code(formula):
    with pytest.raises(ValueError):
        evaluator([formula])


def test_the_oldest_files_go_when_the_folder_is_full(compute_backend, folder, monkeypatch):
    start(PRODUCT, {"x": X}, backend=compute_backend)
    (oldest,) = folder.iterdir()
    os.utime(oldest, (1, 1))
    monkeypatch.setattr(_cache, "_MAX_BYTES", oldest.stat().st_size * 3 // 2)
    start(PRODUCT, {"x": X}, backend=compute_backend, host_fallback=False)
    assert [path == oldest for path in folder.iterdir()] == [False]


START = """
import sys, numpy, glinfer
(y,) = glinfer.InferenceSession(sys.argv[1], sys.argv[2]).run(None, {"x": numpy.ones((40, 64), "float32")})
print(y.sum(), "glinfer._ops.products" in sys.modules)
"""


def test_another_process_takes_the_plan_and_imports_no_operator(compute_backend, tmp_path):
    layers = " ".join(f"p{n} = MatMul(h{n}, w) h{n + 1} = Tanh(p{n})" for n in range(8))
    onnx.save(make_model(f"h0 = Neg(x) {layers} y = Abs(h8)", OPEN_ROWS, {"w": noise(64, 64)}), tmp_path / "m.onnx")
    command = [sys.executable, "-c", START, tmp_path / "m.onnx", compute_backend]
    first, second = (subprocess.check_output(command, text=True, timeout=120).split() for _ in range(2))
    assert first[1] == "True" and second == [first[0], "False"]
