"""`glinfer.ort`: the same client code gives the same answers with it and with onnxruntime."""

import pickle
import queue
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import glinfer
from glinfer import ort
from support.models import make_model, noise

X = noise(2, 3)
MODEL = make_model("y0 = Neg(x) y1 = Abs(x)", {"x": ("float32", ["n", 3])}).SerializeToString()
both = pytest.mark.parametrize("module", [ort, onnxruntime], ids=["glinfer", "onnxruntime"])


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setenv("GLINFER_BACKEND", "numpy")


@both
def test_a_tuned_session(module):
    options = module.SessionOptions()
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = module.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads, options.enable_cpu_mem_arena, options.log_severity_level = 1, False, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 2)
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = module.InferenceSession(MODEL, sess_options=options, providers=providers)
    session.disable_fallback()
    session.set_providers(["CPUExecutionProvider"])
    assert "CPUExecutionProvider" in set(session.get_providers()) & set(module.get_available_providers())
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    run_options = module.RunOptions()
    np.testing.assert_array_equal(
        session.run(output_names=["y1"], input_feed={"x": X}, run_options=run_options), [abs(X)]
    )
    run_options.terminate = True
    with pytest.raises(module.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, {"x": X}, run_options)
    with pytest.raises(module.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[0]})


def test_options_have_onnxruntimes_defaults():
    for name in ("SessionOptions", "RunOptions"):
        theirs = getattr(onnxruntime, name)()
        for field, value in vars(getattr(ort, name)()).items():
            if not field.startswith("_"):
                assert (int(getattr(theirs, field)) if isinstance(value, int) else getattr(theirs, field)) == value


@both
def test_ort_values(module):
    session, x = module.InferenceSession(MODEL), X.copy()
    value = module.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.is_tensor(), value.data_ptr()) == ("cpu", True, x.ctypes.data)
    np.testing.assert_array_equal(session.run(["y0"], {"x": value}), [-X])
    value.update_inplace(2 * X)
    np.testing.assert_array_equal(session.run_with_ort_values(["y0"], {"x": value})[0].numpy(), -2 * X)


@both
def test_io_binding(module):
    session, x, y = module.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y1")
    binding.bind_output("y0", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    x += 1
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    np.testing.assert_array_equal([y, *binding.copy_outputs_to_cpu()], [-x, abs(x), -x])
    target = module.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y0", target)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(target.numpy(), -X)


def test_an_output_bound_to_a_device_stays_there(backend, monkeypatch):
    monkeypatch.setenv("GLINFER_BACKEND", backend)
    session = ort.InferenceSession(MODEL, providers=["CUDAExecutionProvider"])
    assert session.glinfer_session.device.backend == backend
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0))
    binding.bind_output("y0", "cuda")
    for _ in range(3):
        session.run_with_iobinding(binding)
        (result,) = binding.get_outputs()
        binding.bind_ortvalue_input("x", result)
    assert isinstance(result._value, glinfer.DeviceTensor)
    np.testing.assert_allclose(result.numpy(), -X, rtol=1e-6)


def test_run_async_calls_back():
    session, answers = ort.InferenceSession(MODEL), queue.SimpleQueue()
    session.run_async(["y0"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    results, *rest = answers.get(timeout=60)
    assert rest == ["mine", ""] and np.array_equal(results, [-X])
    session.run_async(["z"], {"x": X}, lambda *answer: answers.put(answer), None)
    assert "no output 'z'" in answers.get(timeout=60)[2]


def test_glinfers_own_options():
    session = ort.InferenceSession(MODEL, providers=[("GlinferExecutionProvider", {"max_loop_iterations": 3})])
    assert pickle.loads(pickle.dumps(session)).glinfer_session._context.options["max_loop_iterations"] == 3
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert not ort.InferenceSession(MODEL, options).glinfer_session._context.host_fallback


def test_set_seed_repeats_a_session_but_not_a_node(monkeypatch):
    def draw():
        return ort.InferenceSession(model).run(None, {"x": X})

    model = make_model("y0 = RandomNormalLike(x) y1 = RandomNormalLike(x)", {"x": X})
    monkeypatch.setattr(ort._module, "_seed", None)
    assert not np.array_equal(draw(), draw())
    ort.set_seed(7)
    assert np.array_equal(draw(), draw()) and not np.array_equal(*draw())


def test_what_would_change_the_answer_is_refused():
    with pytest.raises(glinfer.GlinferError, match="weights"):
        ort.SessionOptions().add_initializer("w", ort.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(glinfer.GlinferError, match="pointer on cuda"):
        ort.InferenceSession(MODEL).io_binding().bind_input("x", "cuda", 0, np.float32, [2, 3], 4096)


INSTALLED = """
import importlib.metadata, importlib.util, sys
import glinfer.ort
glinfer.ort.install()
from onnxruntime.quantization import quant_utils  # the real package's
assert quant_utils.InferenceSession is glinfer.ort.InferenceSession
sys.path[:] = []  # as if the real one were not there

import onnxruntime
import onnxruntime.capi._pybind_state as state
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile

assert onnxruntime is glinfer.ort and InferenceSession is glinfer.ort.InferenceSession
assert state is _pybind_state and state.get_available_providers() == onnxruntime.get_available_providers()
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.absent")
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
"""


def test_install_answers_to_every_way_of_importing():
    assert subprocess.run([sys.executable, "-c", INSTALLED], timeout=120).returncode == 0
