"""Sessions in the caller's own moderngl context, and on the caller's own wgpu device."""

import ctypes
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glinfer
from glinfer.errors import BackendError, DeviceLostError, InputError
from support.environment import require
from support.models import assert_close, make_model, noise

moderngl = pytest.importorskip("moderngl")
wgpu = pytest.importorskip("wgpu")

W, X = noise(4, 3), noise(5, 4)
PRODUCT = make_model("y = MatMul(x, w)", {"x": ("float32", ["n", 4])}, {"w": W})
HEIGHT, WIDTH = 5, 67
PIXELS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8)


def new_context():
    return moderngl.create_context(430, standalone=True, **({"backend": "egl"} if sys.platform == "linux" else {}))


@pytest.fixture
def context():
    require("gl")
    context = new_context()
    yield context
    context.release()


def open_in(context, model=PRODUCT):
    return glinfer.InferenceSession(model, host_fallback=False, context=context)


def gl_function(context, name, result=None):
    return ctypes.CFUNCTYPE(result)(context.mglo._context.load_opengl_function(name))


def names_in_use(context):
    tests = [gl_function(context, name, ctypes.c_bool) for name in ("glIsBuffer", "glIsProgram")]
    return [[name for name in range(1, 500) if exists(name)] for exists in tests]


@pytest.fixture
def transfers(monkeypatch):
    """The arrays that go between the host and the device, other than weights."""
    from glinfer_wgpu_gl._runtime.driver import Transfer

    arrays, make = [], Transfer.__new__
    monkeypatch.setattr(Transfer, "__new__", lambda *fields: arrays.append(fields[2]) or make(*fields))
    return arrays


def test_buffers_go_in_and_out_without_the_host(context, transfers):
    source, target = context.buffer(X.tobytes()), context.buffer(b"\1" * 64)
    with open_in(context) as session:
        assert session.run(None, {"x": source}, into={"y": target}) == [target]
        assert not transfers
        assert_close(session.run(None, {"x": source}), [X @ W])
        assert len(transfers) == 1
    assert_close([np.frombuffer(target.read(60), np.float32).reshape(5, 3)], [X @ W])
    assert source.read() == X.tobytes() and target.read(offset=60) == b"\1" * 4


def test_a_buffer_of_64_bit_integers(context):
    ids = np.array([3, -2, 2**40])
    source, target = context.buffer(ids.tobytes()), context.buffer(reserve=24)
    with open_in(context, make_model("y = Add(x, x)", {"x": ("int64", ["n"])})) as session:
        session.run(None, {"x": source}, into={"y": target})
    assert target.read() == (2 * ids).tobytes()


@pytest.mark.parametrize(
    ("dims", "view"),
    [
        ([1, 3, "h", "w"], lambda rgba: rgba[..., :3].transpose(2, 0, 1)[None]),
        (["n", "h", "w", 4], lambda rgba: rgba[None]),
        (["h", "w", 3], lambda rgba: rgba[..., :3]),
        ([HEIGHT, WIDTH], lambda rgba: rgba[..., 0]),
    ],
    ids=["NCHW", "NHWC", "HWC", "HW"],
)
def test_textures_go_in_and_out_without_the_host(context, transfers, dims, view):
    source = context.texture((WIDTH, HEIGHT), 4, PIXELS.tobytes())
    channels = view(PIXELS).size // (HEIGHT * WIDTH)
    target = context.texture((WIDTH, HEIGHT), channels, dtype="f4")
    with open_in(context, make_model("y = Neg(x)", {"x": ("float32", dims)})) as session:
        session.run(None, {"x": source}, into={"y": target})
        assert not transfers
        assert_close(session.run(None, {"x": source}), [view(PIXELS) / np.float32(-255)])
    written = np.frombuffer(target.read(), np.float32).reshape(HEIGHT, WIDTH, channels)
    assert_close([written], [PIXELS[..., :channels] / np.float32(-255)])


def test_an_output_that_never_reached_the_device_is_written_too(context):
    target = context.buffer(reserve=X.nbytes)
    with open_in(context, make_model("y = Identity(x)", {"x": X})) as session:
        session.run(None, {"x": X}, into={"y": target})
    assert target.read() == X.tobytes()


#: The program, the active texture and its binding, the framebuffer, six buffer targets, and the pixel store.
STATE = [0x8B8D, 0x84E0, 0x8069, 0x8CA6, 0x90D3, 0x8A28, 0x8F36, 0x8F37, 0x88ED, 0x88EF]
STATE += [0x0CF2, 0x0CF3, 0x0CF4, 0x0CF5, 0x0D02, 0x0D03, 0x0D04, 0x0D05]
#: The buffer, the start and the size in each slot for storage, and for uniforms.
SLOTS = [0x90D3, 0x90D4, 0x90D5, 0x8A28, 0x8A29, 0x8A2A]
FILL = """#version 430
layout(local_size_x = 1) in;
layout(std430, binding = 1) buffer Out { float value; };
void main() { value += 1.0; }
"""


def state_of(context):
    def read(function, *arguments):
        value = ctypes.c_int()
        gl_function(context, function)(*arguments, ctypes.byref(value))
        return value.value

    slots = [read("glGetIntegeri_v", name, slot) for name in SLOTS for slot in range(16)]
    return [read("glGetIntegerv", name) for name in STATE], slots, context.error


def test_the_callers_state_is_left_as_it_was(context):
    source, target = (context.texture((WIDTH, HEIGHT), 4, PIXELS.tobytes()) for _ in range(2))
    other, counter = context.texture((1, 1), 4), context.buffer(bytes(1024))
    other.use(3)
    counter.bind_to_storage_buffer(0)
    counter.bind_to_storage_buffer(1, offset=256, size=64)
    counter.bind_to_uniform_block(0, offset=512, size=32)
    context.compute_shader(FILL).run()
    for name in (0x0CF2, 0x0CF3, 0x0D02, 0x0D04):
        gl_function(context, "glPixelStorei")(name, 100)
    before = state_of(context)

    model = make_model("y = Sub(one, x)", {"x": ("float32", [1, 4, "h", "w"])}, {"one": np.float32(1)})
    with open_in(context, model) as session:
        session.run(None, {"x": source}, into={"y": target})
        assert state_of(context) == before
        with pytest.raises(InputError):
            session.run(None, {"x": source}, into={"y": other})
        assert state_of(context) == before
    assert state_of(context) == before

    gl_function(context, "glMemoryBarrier")(-1)
    gl_function(context, "glDispatchCompute")(1, 1, 1)
    assert np.frombuffer(counter.read(4, 256), np.float32) == 2
    for name in (0x0D02, 0x0D04):
        gl_function(context, "glPixelStorei")(name, 0)
    assert target.read() == (255 - PIXELS).tobytes()


def test_closed_and_dropped_sessions_leave_nothing_in_the_context(context):
    frame = context.texture((4, 5), 1, X.tobytes(), dtype="f4")
    before = names_in_use(context)
    for _ in range(3):
        open_in(context).run(None, {"x": X})
    gc.collect()
    with open_in(context) as session:
        assert_close(session.run(None, {"x": frame}), [X @ W])
        assert names_in_use(context) != before
    assert names_in_use(context) == before


def test_kept_tensors_pass_between_the_callers_context_and_ours(context):
    negate = make_model("y = Neg(x)", {"x": X})
    with open_in(context, negate) as theirs, glinfer.InferenceSession(negate, "gl") as ours:
        value = X
        for session in (theirs, ours, theirs, theirs):
            (value,) = session.run(None, {"x": value}, keep_on_device=["y"])
        np.testing.assert_array_equal(value.numpy(), X)


def test_what_cannot_be_shared_is_named_and_the_session_goes_on(context):
    released = context.buffer(X.tobytes())
    released.release()
    feeds = {
        "20 bytes": context.buffer(reserve=20),
        "does not fit the shape": context.texture((3, 3), 1),
        "floats or normalised": context.texture((4, 3), 1, dtype="i4"),
        "released": released,
    }
    with open_in(context) as session:
        for words, feed in feeds.items():
            with pytest.raises(InputError, match=f"input 'x'.*{words}"):
                session.run(None, {"x": feed})
        with pytest.raises(InputError, match=r"output 'y'.*60 bytes, and the buffer only 8"):
            session.run(None, {"x": X}, into={"y": context.buffer(reserve=8)})
        with pytest.raises(InputError, match="context cannot be pickled"):
            pickle.dumps(session)
        assert_close(session.run(None, {"x": X}), [X @ W])
    with pytest.raises(InputError, match="not an array that gl takes"):
        glinfer.InferenceSession(PRODUCT, "gl").run(None, {"x": context.buffer(X.tobytes())})
    with pytest.raises(BackendError, match="must be a live moderngl context"):
        open_in(object())


def test_the_context_must_be_current_and_alive(context):
    session = open_in(context)
    assert_close(session.run(None, {"x": X}), [X @ W])
    with ThreadPoolExecutor(1) as pool, pytest.raises(BackendError, match="only on that context's thread"):
        pool.submit(session.run, None, {"x": X}).result()
    other = new_context()
    foreign = other.buffer(X.tobytes())
    open_in(other).run(None, {"x": X})  # so that the two contexts have objects of the same names
    with pytest.raises(BackendError, match="not the current one"):
        session.run(None, {"x": X})
    other.release()
    with context:
        with pytest.raises(InputError, match="another context"):
            session.run(None, {"x": foreign})
        assert_close(session.run(None, {"x": X}), [X @ W])
    context.release()
    with pytest.raises(DeviceLostError):
        session.run(None, {"x": X})
    session.close()


def new_device():
    require("wgpu")
    return wgpu.gpu.request_adapter_sync().request_device_sync()


def test_wgpu_buffers_go_in_and_out_without_the_host(transfers):
    device = new_device()
    source = device.create_buffer_with_data(data=X, usage="COPY_SRC")
    target = device.create_buffer(size=60, usage="COPY_SRC|COPY_DST")
    with glinfer.InferenceSession(PRODUCT, host_fallback=False, wgpu_device=device) as session:
        assert session.run(None, {"x": source}, into={"y": target}) == [target]
        assert not transfers
        with ThreadPoolExecutor(4) as pool:
            for outputs in pool.map(lambda _: session.run(None, {"x": source}), range(8)):
                assert_close(outputs, [X @ W])
    assert_close([np.frombuffer(device.queue.read_buffer(target), np.float32).reshape(5, 3)], [X @ W])


def test_a_wgpu_buffer_that_cannot_be_shared_is_named():
    device = new_device()
    feeds = {
        "usage COPY_SRC": device.create_buffer(size=16, usage="STORAGE"),
        "20 bytes": device.create_buffer(size=20, usage="COPY_SRC"),
        "wgpu_device": new_device().create_buffer(size=16, usage="COPY_SRC"),
    }
    with glinfer.InferenceSession(PRODUCT, wgpu_device=device) as session:
        for words, feed in feeds.items():
            with pytest.raises(InputError, match=f"input 'x'.*{words}"):
                session.run(None, {"x": feed})
        with pytest.raises(InputError, match=r"output 'y'.*usage COPY_DST"):
            session.run(None, {"x": X}, into={"y": feeds["20 bytes"]})
        assert_close(session.run(None, {"x": X}), [X @ W])
    with pytest.raises(InputError, match=r"must be a wgpu\.GPUDevice"):
        glinfer.InferenceSession(PRODUCT, wgpu_device=object())


def test_a_closed_session_lets_go_of_the_callers_wgpu_device():
    device = new_device()
    with glinfer.InferenceSession(PRODUCT, wgpu_device=device) as session:
        session.run(None, {"x": X})
    alive = weakref.ref(device)
    del session, device
    gc.collect()
    assert alive() is None
