"""What was written against release bea7516 keeps working. `glinfer_acme` here is that release's example, unchanged."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import glinfer
from glinfer import ir
from glinfer.backend import Backend, Device, DeviceInfo, Executable, Kernel, Worker
from released import public_api
from support.environment import require
from support.models import assert_close, make_model, noise

HERE = Path(__file__).parent
#: These took any arguments, and always raised.
ONLY_RAISED = {"glinfer.ort:SessionOptions.add_external_initializers"}
X = noise(3, 30)
NEGATE = make_model("y = Neg(x)", {"x": X})


def plugin(**hooks):
    return SimpleNamespace(**{name: glinfer.hookimpl(lambda items=items: items) for name, items in hooks.items()})


def test_every_public_name_and_parameter_is_still_there():
    pytest.importorskip("glinfer_wgpu_gl"), pytest.importorskip("glinfer_webgl_compat")
    now, released = public_api.describe(), json.loads((HERE / "public_api.json").read_text())
    assert released.keys() - now.keys() == set()
    for name, before in released.items():
        if before is not None and name not in ONLY_RAISED:
            by_position = [
                [p.rstrip("=") for p in listed if p[0] != "*" and " " not in p] for listed in (before, now[name])
            ]
            assert by_position[1][: len(by_position[0])] == by_position[0], name
            bare, kept = {p.removeprefix("keyword ") for p in before}, {p.removeprefix("keyword ") for p in now[name]}
            assert all(p in kept or f"{p}=" in kept for p in bare), name
            assert all(p.endswith("=") or p[0] == "*" for p in kept - bare), name


EXAMPLE = """
import functools, sys, numpy as np, glinfer, glinfer_acme
from support.models import assert_close, make_model, noise
assert "released" in glinfer_acme.__file__
body = "g = com.acme.ShiftGate<shift=2>(x, x) a = com.acme.MovingMax<width=2>(g) y = com.acme.MovingMax<width=3>(a)"
model, options = make_model(body, {"x": ("float32", ["n", 30])}), {"backend": sys.argv[1], "plugins": [glinfer_acme]}
session = glinfer.InferenceSession(model, host_fallback=False, **options)
for x in (noise(3, 30), noise(5, 30), noise(1, 30), noise(90, 30)):
    padded = np.pad(np.roll(x, -2, axis=1) / (1 + np.exp(-x)), [(0, 0), (3, 0)], "edge")
    assert_close(session.run(None, {"x": x}), [functools.reduce(np.maximum, [padded[:, n:][:, :30] for n in range(4)])])
kernels = [launch.kernel for launch in glinfer.diagnostics.inspect(model, {"x": x}, **options).launches]
assert kernels.count("acme moving max") == (sys.argv[1] in ("gl", "vulkan")), kernels
"""


def test_the_released_example_plugin_runs(backend):
    script = f"import sys; sys.path[:0] = {[str(HERE), str(HERE.parent)]}\n{EXAMPLE}"
    subprocess.run([sys.executable, "-c", script, backend], check=True, timeout=120)


@pytest.mark.parametrize("name", ["gl", "wgpu", "webgl2"])
def test_a_kernel_that_names_a_backend_is_given_a_device(name):
    seen = []

    def applies(tensor, device):
        seen.append((device.info.backend, bool(device.describe()), device.max_step_inputs > 0))
        return False

    kernel = Kernel("released", ir.Map, (require(name),), rewrite=lambda *_: None, applies=applies, priority=9)
    with glinfer.InferenceSession(NEGATE, name, plugins=[plugin(glinfer_kernels=[kernel])]) as session:
        assert_close(session.run(None, {"x": X}), [-X])
    assert set(seen) == {(name, True, True)}


def test_a_released_backend_is_called_only_inside_call():
    worker, threads = Worker("a released backend"), {}

    def note(method, result):
        threads.setdefault(method, set()).add(threading.current_thread().name)
        return result

    class Negating(Executable):
        def run(self, symbols, inputs, keep):
            return note("run", [-inputs[0]])

    class Released(Device):
        info, max_step_inputs, call = DeviceInfo("released", 0, "a device", "integrated"), 4, worker.call

        def refusal(self, tensor):
            return note("refusal", None)

        def inputs_taken(self, tensor):
            return note("inputs_taken", 1)

        def load(self, schedule):
            return note("load", Negating())

    backend = Backend("released", lambda: [Released.info], lambda _: Released(), priority=None)
    hooks = plugin(glinfer_backends=[backend], glinfer_kernels=[Kernel("map", ir.Map, ("released",), build=print)])
    with glinfer.InferenceSession(NEGATE, "released", plugins=[hooks]) as session:
        assert_close(session.run(None, {"x": X}), [-X])
    worker.stop()
    assert threads == {method: {"a released backend"} for method in ("refusal", "inputs_taken", "load", "run")}


def test_a_session_in_the_callers_context_uses_it_only_inside_call(monkeypatch):
    require("gl")
    moderngl = pytest.importorskip("moderngl")
    context = moderngl.create_context(430, standalone=True, **({"backend": "egl"} if sys.platform == "linux" else {}))
    with glinfer.InferenceSession(NEGATE, context=context) as session:
        driver, depth, places = session._context.device.driver, [], set()

        def call(function, call=driver.call):
            depth.append(None)
            try:
                return call(function)
            finally:
                depth.pop()

        def watched(method):
            return lambda *given: places.add((bool(depth), threading.current_thread())) or method(*given)

        monkeypatch.setattr(driver, "call", call)
        for name in ("compile", "allocate", "submit"):
            monkeypatch.setattr(driver, name, watched(getattr(driver, name)))
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)
    context.release()
    assert places == {(True, threading.current_thread())}
