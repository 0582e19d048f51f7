"""The session's options, its choice of device, and what it says about a model."""

import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import glinfer
from glinfer import _numpy_backend, _registry
from glinfer._session import devices
from glinfer.backend import Backend, DeviceInfo
from glinfer.backend.forks import FORK_ADVICE
from glinfer.errors import BackendError, InputError, UnsupportedError
from support.models import make_model, noise

RELU = make_model("y = Relu(x)", {"x": ("float32", ["n"])})
X = noise(3)


def overridable_model():
    model = make_model("y = Add(x, w)", {"x": X, "w": X}, {"w": np.ones(3, np.float32)})
    helper.set_model_props(model, {"labels": "cat\ndog"})
    model.doc_string, model.graph.doc_string, model.producer_name, model.model_version = "about", "inner", "me", 7
    return model


def test_describes_a_model_as_onnxruntime_does():
    model = overridable_model()
    tensor = helper.make_tensor_type_proto(TensorProto.INT64, ["batch", None, 4])
    kinds = [
        tensor,
        helper.make_tensor_type_proto(TensorProto.STRING, None),
        helper.make_tensor_type_proto(TensorProto.BOOL, [-1, 0]),
        helper.make_tensor_type_proto(TensorProto.DOUBLE, []),
        helper.make_sequence_type_proto(tensor),
        helper.make_optional_type_proto(tensor),
        helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])),
    ]
    model.graph.input.extend(helper.make_value_info(f"unused{n}", kind) for n, kind in enumerate(kinds))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [3]))
    ours, theirs = glinfer.InferenceSession(model, "numpy"), onnxruntime.InferenceSession(model.SerializeToString())
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, want = ([(x.name, x.type, x.shape) for x in getattr(session, getter)()] for session in (ours, theirs))
        assert got == want
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


def test_an_initializer_can_be_overridden_for_one_run():
    session = glinfer.InferenceSession(overridable_model(), "numpy")
    for feed, want in [({"x": X}, X + 1), ({"x": X, "w": X}, X + X), ({"x": X}, X + 1)]:
        np.testing.assert_array_equal(session.run(None, feed)[0], want)


def test_outputs_come_in_the_order_asked_for():
    session = glinfer.InferenceSession(make_model("y0 = Neg(x) y1 = Abs(x)", {"x": X}), "numpy")
    np.testing.assert_array_equal(session.run(["y1", "y0", "y1"], {"x": X}), [abs(X), -X, abs(X)])
    np.testing.assert_array_equal(session.run([], {"x": X}), [-X, abs(X)])
    with pytest.raises(InputError, match="no output 'z': its outputs are 'y0', 'y1'"):
        session.run(["z"], {"x": X})


def test_the_callers_model_is_neither_changed_nor_watched():
    model = make_model("y = Add(x, w)", {"x": noise(2000)}, {"w": noise(2000)})
    before = model.SerializeToString()
    session = glinfer.InferenceSession(model, "numpy")
    assert model.SerializeToString() == before
    model.graph.initializer[0].raw_data, model.graph.node[0].op_type = bytes(8000), "Mul"
    np.testing.assert_array_equal(session.run(None, {"x": noise(2000)})[0], 2 * noise(2000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "metal"}, "no backend 'metal': .*numpy"),
        ({"backend": "gl", "block_plugins": ["wgpu_gl"]}, r"not installed: .*pip install .*\[gl\]"),
        ({"backend": "numpy", "context": 1}, "'numpy' does not take the option context"),
        ({"presicion": "float16"}, "no backend takes the option presicion"),
        ({"backend": "numpy", "device": 3}, "no device 3"),
        ({"backend": onnxruntime.SessionOptions()}, "glinfer.ort"),
        ({"providers": ["CPUExecutionProvider"]}, "providers is onnxruntime's.*glinfer.ort"),
        ({"precision": "int8"}, "precision must be"),
        ({"max_loop_iterations": -1}, "max_loop_iterations"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(glinfer.GlinferError, match=message):
        glinfer.InferenceSession(RELU, **options)


def test_all_unknown_operators_are_listed_at_once():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "com.acme": 2, "local": 1]>
        g (float[3] x, bool c) => (float[3] y) {
            a = com.acme.First(x)
            b = Gelu(a)
            d = local.Mine(b)
            y = If(c) <then_branch = t () => (float[3] u) { u = Second(d) },
                       else_branch = e () => (float[3] v) { v = Relu(d) }>
        }
        <domain: "local", opset_import: ["org.other": 5]>
        Mine (p) => (q) { q = org.other.Third(p) }
    """)
    with pytest.raises(UnsupportedError) as raised:
        glinfer.InferenceSession(model, "numpy")
    for use in [
        "First (domain com.acme, opset 2)",
        "Second (domain ai.onnx, opset 18)",
        "Third (domain org.other, opset 5)",
    ]:
        assert use in str(raised.value)
    assert "Mine" not in str(raised.value)


def test_an_opset_from_the_future_is_refused():
    future = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(UnsupportedError, match=f"opset {future} of ai.onnx"):
        glinfer.InferenceSession(make_model("y = Relu(x)", {"x": X}, opset=future), "numpy")


def test_use_after_close_is_an_error(backend):
    with glinfer.InferenceSession(RELU, backend) as session:
        session.run(None, {"x": X})
    session.close()
    for use in (lambda: session.run(None, {"x": X}), lambda: pickle.dumps(session)):
        with pytest.raises(glinfer.GlinferError, match="closed"):
            use()


def test_a_pickle_holds_the_model_and_the_options(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(make_model("y = Add(x, w)", {"x": noise(2000)}, {"w": noise(2000)}), path)
    data = pickle.dumps(glinfer.InferenceSession(path, "numpy", max_loop_iterations=5))
    path.unlink()
    session = pickle.loads(data)
    assert (session.device.backend, session._context.options["max_loop_iterations"]) == ("numpy", 5)
    np.testing.assert_array_equal(session.run(None, {"x": noise(2000)})[0], 2 * noise(2000))


class Machine:
    """Stands in for all the installed backends, and notes which were asked for their devices."""

    def __init__(self):
        self.backends, self.probed = [], []

    def add(self, name, kinds, priority=0, error=None, options=()):
        infos = [DeviceInfo(name, index, f"{name} {kind}", kind) for index, kind in enumerate(kinds)]

        def list_devices():
            self.probed.append(name)
            if not infos:
                raise BackendError(f"install lib{name}")
            return infos

        def open_device(given):
            if error:
                raise BackendError(error) if isinstance(error, str) else error
            device = _numpy_backend._Device()
            device.info = infos[given["device"] or 0]
            return device

        self.backends.append(Backend(name, list_devices, open_device, options, priority))

    def open(self, **options):
        plugin = SimpleNamespace(glinfer_backends=glinfer.hookimpl(lambda: self.backends))
        others = [plugin.name for plugin in _registry.installed().plugins if not plugin.built_in]
        return glinfer.InferenceSession(RELU, plugins=[plugin], block_plugins=others, **options).device.name


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(devices, "_warned", set())
    return Machine()


def test_auto_stops_at_the_first_discrete_gpu_that_opens(machine):
    machine.add("last", ["discrete"], priority=1)
    machine.add("busy", ["discrete"], priority=4, error="it is taken")
    machine.add("weak", ["integrated"], priority=3)
    machine.add("good", ["software", "discrete"], priority=2)
    machine.add("manual", ["discrete"], priority=None)
    assert machine.open() == "good discrete"
    assert machine.probed == ["busy", "weak", "good"]


def test_auto_ranks_by_kind_and_then_by_priority(machine):
    machine.add("soft", ["software"], priority=9)
    machine.add("low", ["integrated"], priority=1)
    machine.add("high", ["integrated"], priority=2)
    assert machine.open() == "high integrated"
    assert machine.open(device="LOW") == "low integrated"
    with pytest.raises(BackendError, match="no device 'radeon'"):
        machine.open(device="radeon")


def test_an_option_narrows_auto(machine):
    machine.add("best", ["discrete"], priority=2)
    machine.add("sharing", ["integrated"], options=("context",))
    assert machine.open(context=object()) == "sharing integrated"
    assert machine.probed == []


@pytest.mark.parametrize(
    ("kinds", "options", "chosen"),
    [
        (["software"], {}, "NumPy on the CPU"),
        (["software"], {"precision": "float16"}, "NumPy on the CPU"),
        (["software"], {"host_fallback": False}, "mesa software"),
        ([], {}, "NumPy on the CPU"),
    ],
)
def test_auto_warns_once_without_a_gpu(machine, kinds, options, chosen):
    machine.add("absent", [])
    machine.add("mesa", kinds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [machine.open(**options), machine.open(**options)] == [chosen, chosen]
    assert ["install libabsent" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:glinfer found no GPU")
@pytest.mark.parametrize("options", [{"device": 0}, {"device": "software"}, {"limits": {}}], ids=str)
def test_a_device_or_a_backends_option_keeps_the_software_renderer(machine, options):
    machine.add("mesa", ["software"], priority=-1, options=("limits",))
    machine.add("other", ["software"], priority=-2, options=("limits",))
    assert machine.open(**options) == "mesa software"


@pytest.mark.parametrize("error", [BackendError("taken"), UnsupportedError("too small"), ZeroDivisionError()], ids=repr)
def test_a_device_that_will_not_open_gives_way_to_the_next(machine, error):
    machine.add("broken", ["discrete", "integrated"], priority=2, error=error)
    machine.add("old", ["integrated"], priority=1)
    assert machine.open() == "old integrated"


def test_a_bad_option_does_not_choose_the_device(machine):
    machine.add("strict", ["discrete"], error=InputError("no such limit"))
    with pytest.raises(InputError, match="no such limit"):
        machine.open()


def test_auto_does_not_land_on_numpy_without_host_fallback(machine):
    machine.add("busy", ["discrete"], error="it is taken")
    with pytest.raises(BackendError, match=r"host_fallback is False.*busy: it is taken"):
        machine.open(host_fallback=False)


def test_auto_does_not_hide_a_fork(machine):
    machine.add("forked", ["discrete"], error=FORK_ADVICE)
    with pytest.raises(BackendError, match="spawn"):
        machine.open()
