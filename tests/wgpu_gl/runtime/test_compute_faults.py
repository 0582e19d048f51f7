"""The compute backends under faults, which are injected at the driver's boundary, and under lowered limits."""

import itertools
import subprocess
import sys

import numpy as np
import onnx
import pytest

import glinfer
from glinfer.errors import BackendError, DeviceLostError, InputError, UnsupportedError
from support.environment import require
from support.fragment_plans import IMAGE, NETWORK, WEIGHTS, network_session
from support.models import assert_close, check, make_model, noise, onnxruntime_run

wgpu = pytest.importorskip("wgpu")
OUT_OF_MEMORY, CONTEXT_LOST = 0x0505, 0x0507
RIGHT = onnxruntime_run(make_model(NETWORK, IMAGE, WEIGHTS), IMAGE)
X = {"x": np.float32([1, 2])}
NEGATE = make_model("y = Neg(x)", X)


class Gl:
    """A call that fails does nothing, and sets an error."""

    def __init__(self, driver, patch):
        self.gl, self.patch = driver.gl, patch
        self.calls = {
            "allocate": [(self.gl, "BufferStorage"), (self.gl, "BufferData")],
            "upload": [(self.gl, "BufferSubData")],
            "run": [(self.gl, "DispatchCompute")],
            "submit": [(self.gl, "Flush")],
            "compile": [(self.gl, "ShaderSource")],
            "link": [(self.gl, "LinkProgram")],
        }

    def failure(self, fault):
        errors, get_error = [], self.gl.GetError
        self.patch.setattr(self.gl, "GetError", lambda: errors.pop() if errors else get_error())
        codes = {"memory": [OUT_OF_MEMORY], "lost": [CONTEXT_LOST], "shader": []}[fault]
        return lambda: errors.extend(codes)


class Wgpu:
    """A call that fails raises what wgpu-native reports."""

    def __init__(self, driver, patch):
        from wgpu.backends.wgpu_native._api import libf

        self.calls = {
            "allocate": [(libf, "wgpuDeviceCreateBuffer")],
            "upload": [(libf, "wgpuQueueWriteBuffer")],
            "run": [(libf, "wgpuQueueSubmit")],
            "submit": [(libf, "wgpuQueueSubmit")],
            "compile": [(libf, "wgpuDeviceCreateShaderModuleTrusted")],
            "link": [(libf, "wgpuDeviceCreateComputePipeline")],
        }

    def failure(self, fault):
        def fail():
            if fault == "memory":
                raise wgpu.GPUOutOfMemoryError("Not enough memory left")
            raise wgpu.GPUValidationError("Parent device is lost" if fault == "lost" else "Internal error")

        return fail


class Vulkan:
    """A call that fails does nothing, and returns an error. An upload has no call of its own that can fail."""

    def __init__(self, driver, patch):
        names = {
            "allocate": ["CreateBuffer", "BindBufferMemory"],
            "upload": ["BeginCommandBuffer", "EndCommandBuffer"],
            "run": ["QueueSubmit", "CreateDescriptorPool", "AllocateDescriptorSets", "CreateCommandPool"],
            "submit": ["QueueSubmit"],
            "compile": ["CreateShaderModule"],
            "link": ["CreateComputePipelines"],
        }
        self.calls = {action: [(driver.device, name) for name in names[action]] for action in names}

    def failure(self, fault):
        return lambda: {"memory": -2, "lost": -4, "shader": -13}[fault]


def intercept(patch, session, action, fault=None, at=0):
    """Count a kind of call to the driver, and make the one numbered `at` fail. Gives the list of those made."""
    boundary = {"wgpu": Wgpu, "vulkan": Vulkan}.get(session.device.backend, Gl)(session._context.device.driver, patch)
    fail, made = fault and boundary.failure(fault), []

    def wrap(real):
        def call(*arguments):
            made.append(action)
            return fail() if fail and len(made) == at + 1 else real(*arguments)

        return call

    for owner, name in boundary.calls[action]:
        patch.setattr(owner, name, wrap(getattr(owner, name)))
    return made


@pytest.mark.parametrize("action", ["allocate", "upload", "run"])
def test_running_out_of_memory_at_any_call_is_an_error_and_the_session_recovers(compute_backend, monkeypatch, action):
    messages = []
    for at in itertools.count():
        with network_session(compute_backend) as session:
            with monkeypatch.context() as patch:
                made = intercept(patch, session, action, "memory", at)
                try:
                    session.run(None, IMAGE)
                except BackendError as error:
                    messages.append(str(error))
                    patch.undo()
                    # Still in the handler, where the traceback keeps alive all that was half made.
                    assert_close(session.run(None, IMAGE), RIGHT)
            if len(made) <= at:
                break
    assert len(messages) == at > 0
    assert all("ran out of memory" in message for message in messages)
    assert action == "run" or (action, compute_backend) == ("upload", "vulkan") or "Conv '" in messages[0]


@pytest.mark.parametrize("action", ["compile", "link"])
def test_a_failed_shader_names_the_node(compute_backend, monkeypatch, action):
    factor = len(action) + 0.375  # a shader that no other test has compiled
    with glinfer.InferenceSession(
        make_model("y = Mul(x, k)", X, {"k": np.float32(factor)}), compute_backend
    ) as session:
        with monkeypatch.context() as patch, pytest.raises(BackendError, match=r"Mul 'y'.*could not compile"):
            intercept(patch, session, action, "shader")
            session.run(None, X)
        assert session.run(None, X)[0].tolist() == [factor, 2 * factor]


@pytest.mark.parametrize("action", ["allocate", "run"])
def test_a_lost_device_kills_its_sessions_and_a_new_one_works(compute_backend, monkeypatch, action):
    first, second = (glinfer.InferenceSession(NEGATE, compute_backend) for _ in range(2))
    (kept,) = second.run(None, X, keep_on_device=["y"])
    with monkeypatch.context() as patch, pytest.raises(DeviceLostError):
        intercept(patch, first, action, "lost")
        first.run(None, X)
    with glinfer.InferenceSession(NEGATE, compute_backend) as fresh:
        assert fresh.run(None, X)[0].tolist() == [-1, -2]
        for use in (first.run, second.run, lambda *_: kept.numpy(), lambda *_: fresh.run(None, {"x": kept})):
            with pytest.raises(DeviceLostError, match="open a new session"):
                use(None, X)
        assert fresh.run(None, X)[0].tolist() == [-1, -2]
    first.close(), second.close()


DESTROY = """
import sys, numpy, wgpu, glinfer
x = {"x": numpy.float32([1, 2])}
for warm in (False, True):
    device = wgpu.gpu.request_adapter_sync().request_device_sync()
    with glinfer.InferenceSession(sys.argv[1], "wgpu", wgpu_device=device) as session:
        if warm:
            session.run(None, x)
        device.destroy()
        device._poll(True)
        try:
            session.run(None, x)
        except glinfer.GlinferError as error:
            print(type(error).__name__)
"""


def test_a_wgpu_device_that_is_really_destroyed_does_not_abort_the_process(tmp_path):
    require("wgpu")
    onnx.save(NEGATE, tmp_path / "model.onnx")
    printed = subprocess.check_output([sys.executable, "-c", DESTROY, tmp_path / "model.onnx"], text=True, timeout=100)
    assert printed.split() == ["DeviceLostError"] * 2


def test_long_work_is_cut_into_submissions(compute_backend, monkeypatch):
    feeds = {"x": noise(512, 64)}
    model = make_model("y = MatMul(x, w)", feeds, {"w": noise(64, 256)})
    submissions = []
    for limits in ({}, {"submission_flops": 2 * 512 * 64 * 256 // 8}):
        with glinfer.InferenceSession(model, compute_backend, limits=limits) as session, monkeypatch.context() as patch:
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
            made = intercept(patch, session, "submit")
            session.run(None, feeds)
            submissions.append(len(made))
    assert submissions[0] <= 1 and submissions[1] >= 6


@pytest.mark.parametrize("limits", [{"groups": 6}, {"submission_flops": 20_000}], ids=min)
def test_a_plan_goes_between_sizes_that_are_cut_and_sizes_that_are_not(compute_backend, limits):
    layers = " ".join(f"a{n + 1} = Softmax<axis={n % 2}>(a{n})" for n in range(50 if "groups" in limits else 3))
    model = make_model(f"a0 = Neg(x) {layers} y = Add(x, a{layers.count('Softmax')})", {"x": ("float32", ["n", 6])})
    with glinfer.InferenceSession(model, compute_backend, limits=limits) as session:
        for rows in (20, 60, 400, 9, 10, 10, 10, 300, 11, 12, 400, 399):
            feeds = {"x": noise(rows, 6)}
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))


def test_commands_recorded_ahead_serve_only_a_run_of_the_same_kind(compute_backend):
    model = make_model("y = Neg(x) y1 = Abs(x)", {"x": ("float32", ["n"])})
    with glinfer.InferenceSession(model, compute_backend) as session:
        for turn, (size, kept) in enumerate([(8, []), (9, []), (9, ["y"]), (9, []), (40, []), (9, []), (9, ["y1"])]):
            for repeat in range(4):
                x = noise(size, seed=4 * turn + repeat)
                assert_close(map(np.asarray, session.run(None, {"x": x}, keep_on_device=kept)), [-x, abs(x)], 0)
                if repeat == turn:  # closing a session frees the staging buffers of all
                    glinfer.InferenceSession(NEGATE, compute_backend).close()


def test_types_of_c_are_parsed_briefly_to_the_same_result():
    import cffi

    from glinfer_wgpu_gl._runtime.wgpu.parsing import parse_briefly

    plain, brief = cffi.FFI(), cffi.FFI()
    for ffi in (plain, brief):
        ffi.cdef("typedef uint32_t Flag; typedef struct { Flag a; double b; } Pair; typedef char Unused;")
    parse_briefly(brief)
    for name in ("Pair *", "Flag[]", "uint8_t *", "void(*)(Flag, Pair *, size_t)"):
        assert repr(brief.typeof(name)) == repr(plain.typeof(name))
    assert "Unused" in str(plain._parser._parse("Flag x;")[0]) and "Unused" not in str(
        brief._parser._parse("Flag x;")[0]
    )


LEAST = {"invocations": 256, "shared_bytes": 16384, "bindings": 8}


@pytest.mark.parametrize("limits", [LEAST, {"groups": 3}, {"submission_flops": 2000}], ids=lambda limits: min(limits))
def test_a_network_under_lowered_limits(compute_backend, limits):
    with network_session(compute_backend, limits=limits) as session:
        assert_close(session.run(None, IMAGE), RIGHT)


def test_more_inputs_than_bindings(compute_backend):
    feeds = {f"x{n}": noise(3, 5, seed=n) for n in range(20)}
    check(compute_backend, f"y = Sum({', '.join(feeds)}) y1 = Concat<axis=1>({', '.join(feeds)})", feeds, limits=LEAST)


LARGER_THAN_A_BINDING = {
    "input and output": ("t = Transpose(x) y = Neg(t)", {"x": noise(41, 61)}, {}),
    "table": ("y = Gather(w, x)", {"x": np.array([0, 149, 75, 33])}, {"w": noise(150, 20)}),
    "weight": ("y = MatMul(x, w)", {"x": noise(3, 20)}, {"w": noise(20, 150)}),
    "product": ("y = MatMul(x, w)", {"x": noise(70, 20)}, {"w": noise(20, 36)}),
    "convolution": ("y = Conv<pads=[1,1,1,1]>(x, w)", {"x": noise(1, 4, 20, 20)}, {"w": noise(4, 4, 3, 3)}),
    "rows": ("y = Softmax(x) y1 = ReduceSum(y)", {"x": noise(30, 100)}, {}),
    "pairs of words": ("y = Add(x, x)", {"x": np.arange(1300) << 31}, {}),
}


@pytest.mark.parametrize("case", LARGER_THAN_A_BINDING)
def test_a_tensor_larger_than_a_binding_is_split(compute_backend, case):
    check(compute_backend, *LARGER_THAN_A_BINDING[case], limits={**LEAST, "binding_bytes": 4096})


@pytest.mark.parametrize(
    ("limits", "error", "words"),
    [
        ({"memory_bytes": 150_000}, BackendError, "memory_bytes is 150000.*MatMul 'y'"),
        ({"buffer_bytes": 50_000}, BackendError, "buffer_bytes is 50000.*MatMul 'y'"),
        ({"binding_bytes": 4096, "bindings": 8}, UnsupportedError, "MatMul 'y'.*bind"),
    ],
    ids=["memory", "buffer", "bindings"],
)
def test_what_cannot_fit_is_refused_before_anything_is_allocated(compute_backend, limits, error, words):
    weights = noise(16, 64)
    for rows, allowed in ((1000, 0), ("n", weights.nbytes)):  # a plan for any size loads its weights first
        model = make_model("y = MatMul(x, w)", {"x": ("float32", [rows, 16])}, {"w": weights})
        with glinfer.InferenceSession(model, compute_backend, host_fallback=False, limits=limits) as session:
            with pytest.raises(error, match=words):
                session.run(None, {"x": noise(1000, 16)})
            assert session._context.device.memory()[1] <= allowed
            if allowed:
                assert_close(session.run(None, {"x": noise(2, 16)}), [noise(2, 16) @ weights])


@pytest.mark.parametrize(
    ("limits", "words"),
    [(8, "must be a dict"), ({"samplers": 8}, "no limit 'samplers'.*bindings"), ({"bindings": 2}, "at least 4")],
)
def test_a_bad_limit_is_named(compute_backend, limits, words):
    with pytest.raises(InputError, match=words):
        glinfer.InferenceSession(NEGATE, compute_backend, limits=limits)
