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
from glinfer._registry import installed
from glinfer.backend import Backend, DeviceInfo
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


@both
def test_a_missing_feed_is_a_value_error(module):
    session = module.InferenceSession(MODEL)
    for run in (session.run, session.run_with_ort_values, lambda *given: session.run_async(*given, print, None)):
        with pytest.raises(ValueError, match="'x'") as caught:
            run(None, {"z": X})
        assert module is onnxruntime or isinstance(caught.value, glinfer.errors.InputError)


@both
def test_an_ort_value_gives_dlpack(module):
    x = X.copy()
    value = module.OrtValue.ortvalue_from_numpy(x)
    assert value.__dlpack_device__() == (1, 0)
    assert np.shares_memory(np.from_dlpack(value), x) and np.array_equal(np.from_dlpack(value), X)


@both
@pytest.mark.parametrize(
    ("overridden", "shapes"),
    [(False, [["n", None, 3], [3, None, "n"]]), (True, [[2, 5, 3], [3, 5, 2]])],
)
def test_shapes_are_overridden_and_inferred(module, overridden, shapes):
    model = make_model("y0 = Transpose(x) y1 = NonZero(x)", {"x": ("float32", ["n", None, 3])})
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_TIME"
    options = module.SessionOptions()
    if overridden:
        options.add_free_dimension_override_by_name("n", 2)
        options.add_free_dimension_override_by_denotation("data_time", 5)
    session = module.InferenceSession(model.SerializeToString(), options)
    assert [x.shape for x in (*session.get_inputs(), *session.get_outputs())] == [*shapes, [3, None]]
    assert [x.type for x in session.get_outputs()] == ["tensor(float)", "tensor(int64)"]


@both
def test_a_computed_shape_is_inferred(module):
    model = make_model("y = Add(x, w)", {"x": np.arange(1)}, {"w": np.arange(2000)})
    assert module.InferenceSession(model.SerializeToString()).get_outputs()[0].shape == [2000]
    model = make_model("s = Shape(x) y = Reshape(z, s)", {"x": X, "z": X.ravel()})
    assert module.InferenceSession(model.SerializeToString()).get_outputs()[0].shape == [2, 3]


@both
def test_a_session_on_a_listed_device(module):
    assert module.get_build_info().startswith("ORT Build Info: ")
    devices = module.get_ep_devices()
    assert {device.ep_name for device in devices} <= set(module.get_available_providers())
    assert devices[-1].device.type == module.OrtHardwareDeviceType.CPU and devices[0].device.device_id == 0
    options = module.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    assert options.has_providers()
    np.testing.assert_array_equal(module.InferenceSession(MODEL, options).run(["y0"], {"x": X}), [-X])


def test_device_id_counts_the_gpus_best_first(monkeypatch):
    def open_(options):
        opened.append(options["device"])
        return backends["numpy"].open({**options, "device": None})

    def session(provider, device_id):
        return ort.InferenceSession(MODEL, providers=[provider], provider_options=[{"device_id": device_id}])

    kinds, opened, backends = ["integrated", "software", "discrete", "discrete"], [], installed().backends
    infos = [DeviceInfo("several", index, f"card {index}", kind) for index, kind in enumerate(kinds)]
    monkeypatch.setitem(backends, "several", Backend("several", lambda: infos, open_))
    monkeypatch.setenv("GLINFER_BACKEND", "several")
    assert [device.ep_options.get("device") for device in ort.get_ep_devices()] == ["2", "3", "0", None]
    for provider, device_id in [("CUDA", 0), ("CUDA", "1"), ("Glinfer", 0), ("Glinfer", 2), ("CPU", 1)]:
        session(f"{provider}ExecutionProvider", device_id)
    with pytest.warns(RuntimeWarning, match="no device_id 3"):
        session("CUDAExecutionProvider", 3)
    assert opened == [None, 3, None, 0, None, None]
    with pytest.raises(glinfer.errors.BackendError, match="no device_id 3"):
        session("GlinferExecutionProvider", 3)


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


def test_install_warns_if_it_comes_too_late():
    program = "import {}glinfer.ort; glinfer.ort.install(); glinfer.ort.install()"
    for first, warnings in (("onnxruntime, ", 1), ("", 0)):
        command = [sys.executable, "-W", "always", "-c", program.format(first)]
        errors = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr
        assert errors.count("RuntimeWarning: the real onnxruntime was imported") == warnings


def test_install_answers_to_every_way_of_importing():
    assert subprocess.run([sys.executable, "-c", INSTALLED], timeout=120).returncode == 0
