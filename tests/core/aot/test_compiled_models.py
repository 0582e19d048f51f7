"""A model compiled ahead of time is data: one process makes it with no driver, and another runs it with no planner."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

from glinfer.aot import compile_model
from glinfer.backend import DeviceInfo
from glinfer.errors import UnsupportedError
from glinfer.program import Branch, Loop, TensorType, from_json, to_json
from support.environment import ROOT
from support.fragment_plans import IMAGE, NETWORK, WEIGHTS
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.replayer import Replayer

pytest.importorskip("glinfer_wgpu_gl")
from glinfer_wgpu_gl._backends import BACKENDS
from glinfer_wgpu_gl._compile.device import TargetDevice
from glinfer_wgpu_gl._target import Limits, Target

DIALECTS = {"vulkan": "vulkan", "gl": "glsl", "gles": "essl", "wgpu": "wgsl"}
X, W = noise(6, 8), noise(8, 8)
BRANCH = """s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) y = If(c) <
    then_branch = a () => (float[] p) { p = MatMul(x, w) }, else_branch = b () => (float[] q) { q = Neg(x) }>"""
LOOP = """y, y1 = Loop(trips, on, x) <body = b (int64 i, bool c, float[6, 8] h) => (bool d, float[6, 8] g, float r) {
    p = MatMul(h, w) g = Tanh(p) r = ReduceSum<keepdims=0>(g) d = Less(r, limit) }>"""
READ_BACK = """p = Greater(x, zero) ones = Cast<to=7>(p) flat = Reshape(ones, all) n = ReduceSum(flat)
    line = Reshape(x, all) first = Slice(line, start, n) y = Softmax(first)"""
CONSTANTS = {"w": W, "zero": np.float32(0), "on": np.array(True), "all": [-1], "start": [0]}


def made_up(backend):
    limits = Limits(128, 16384, 6, 1 << 20, 1 << 24, cores=7, submission_flops=1 << 30, registers=96)
    return TargetDevice(DeviceInfo("made up", 0, "no GPU", "integrated"), Target(DIALECTS[backend], limits))


def replay(backend, compiled, all_feeds):
    device = next(one for one in BACKENDS if one.name == backend).open({})
    try:
        replayer = device.call(lambda: Replayer(compiled, device.load_program))
        return [device.call(lambda feeds=feeds: replayer.run(feeds)) for feeds in all_feeds]
    finally:
        device.close()


def assert_replays(backend, body, all_feeds):
    model = make_model(body, all_feeds[0], CONSTANTS)
    compiled = from_json(*to_json(compile_model(model, made_up(backend), all_feeds[0])))
    for feeds, got in zip(all_feeds, replay(backend, compiled, all_feeds), strict=True):
        assert_close(got, onnxruntime_run(model, feeds), 1e-4)
    return compiled


def test_both_sides_of_a_branch_are_compiled(compute_backend):
    compiled = assert_replays(compute_backend, BRANCH, [{"x": abs(X)}, {"x": -abs(X)}])
    assert any(isinstance(step, Branch) for step in compiled.mains[0].instructions)


def test_a_loop_ends_by_its_count_or_its_condition(compute_backend):
    ends = [(3, 99), (7, 99), (7, -99)]
    all_feeds = [{"x": X, "trips": np.array(n), "limit": np.array(limit, np.float32)} for n, limit in ends]
    compiled = assert_replays(compute_backend, LOOP, all_feeds)
    assert any(isinstance(step, Loop) for step in compiled.mains[0].instructions)


def test_a_size_that_is_read_back_is_a_symbol(compute_backend):
    compiled = assert_replays(compute_backend, READ_BACK, [{"x": X}, {"x": X + 0.5}, {"x": X - 0.5}])
    assert len(compiled.plans) == 2


def test_a_runtime_gives_the_counters_of_random_operators(compute_backend):
    compiled = compile_model(make_model("y = RandomUniformLike(x)", {"x": X}), made_up(compute_backend), {"x": X})
    (first,), (second,) = replay(compute_backend, from_json(*to_json(compiled)), [{"x": X}] * 2)
    assert not np.array_equal(first, second) and 0.3 < first.mean() < 0.7


def test_indices_are_checked_by_the_runtime(compute_backend):
    model = make_model("j = Neg(i) y = Gather(w, j)", {"i": np.int64([1, 2])}, {"w": W})
    compiled = compile_model(model, made_up(compute_backend), {"i": TensorType(np.dtype("int64"), (2,))})
    assert_close(replay(compute_backend, compiled, [{"i": np.int64([-1, 2])}])[0], [W[[1, -2]]])
    with pytest.raises(IndexError, match="Gather 'y'"):
        replay(compute_backend, compiled, [{"i": np.int64([-8, 2])}])


def test_the_nodes_that_need_the_host_are_all_named():
    model = make_model("wide = Cast<to=11>(x) y = Sqrt(wide) y1 = Det(w)", {"x": X, "w": W})
    with pytest.raises(UnsupportedError, match=r"Cast 'wide'.*Sqrt 'y'.*Det 'y1'"):
        compile_model(model, made_up("gl"), {"x": X, "w": W})


FORBID = """
import pickle, sys
class Forbidden:
    def find_spec(self, name, *_):
        if any(name == root or name.startswith(root + ".") for root in {}):
            raise ImportError(name + " may not be imported")
sys.meta_path.insert(0, Forbidden())
folder, backend = sys.argv[1:]
"""
NO_DRIVER = ["OpenGL", "moderngl", "glcontext", "wgpu", "glinfer_opengl", "glinfer_wgpu_gl._runtime"]
COMPILE = f"""{FORBID.format(NO_DRIVER)}
import numpy as np
from glinfer.aot import compile_model
from glinfer.backend import DeviceInfo
from glinfer.program import TensorType, to_json
from glinfer_wgpu_gl._compile.device import TargetDevice
from glinfer_wgpu_gl._target import Limits, Target
target = Target({DIALECTS}[backend], Limits(128, 16384, 6, 1 << 20, 1 << 24, cores=7, submission_flops=1 << 30))
device = TargetDevice(DeviceInfo("made up", 0, "no GPU", "integrated"), target)
text, blobs = to_json(compile_model(folder + "/m.onnx", device, {{"x": TensorType(np.dtype("f"), (2, 3, 21, 23))}}))
with open(folder + "/compiled", "wb") as file:
    pickle.dump((text, [(blob.key, blob.read()) for blob in blobs]), file)
"""
NO_PLANNER = ["glinfer._plan", "glinfer._ops", "glinfer._executor", "glinfer_wgpu_gl._compile"]
RUN = f"""{FORBID.format(NO_PLANNER)}
import types, numpy as np
from glinfer.program import from_json
from glinfer_wgpu_gl._runtime.executable import ComputeExecutable
from glinfer_wgpu_gl._runtime.gl import contexts
from glinfer_wgpu_gl._runtime.memory import Memory
from glinfer_wgpu_gl._runtime.vulkan import adapters as vulkan
from glinfer_wgpu_gl._runtime.wgpu import adapters as wgpu
from support.replayer import Replayer
with open(folder + "/compiled", "rb") as file:
    text, arrays = pickle.load(file)
blobs = [types.SimpleNamespace(key=key, shape=x.shape, dtype=x.dtype, read=x.copy) for key, x in arrays]
adapters = {{"vulkan": vulkan, "wgpu": wgpu}}.get(backend)
driver = adapters.open_driver({{}}) if adapters else contexts.open_driver(backend, {{}})
memory = Memory(driver, driver.limits)
def load(program):
    return ComputeExecutable(program, driver, memory, driver.limits)
def run():
    return Replayer(from_json(text, blobs), load).run({{"x": np.load(folder + "/x.npy")}})
np.save(folder + "/y.npy", driver.call(run)[0])
"""


def test_one_process_compiles_with_no_driver_and_another_runs_with_no_kernel(compute_backend, tmp_path):
    model = make_model(NETWORK, IMAGE, WEIGHTS)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", IMAGE["x"])
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    for script in (COMPILE, RUN):
        command = [sys.executable, "-c", script, tmp_path, compute_backend]
        subprocess.run(command, check=True, timeout=120, env=os.environ | {"PYTHONPATH": paths})
    assert isinstance(pickle.loads((tmp_path / "compiled").read_bytes())[0], str)
    assert_close([np.load(tmp_path / "y.npy")], onnxruntime_run(model, IMAGE))
