"""The contexts of all the OpenGL backends: which devices are listed, and what happens at a GPU reset."""

import re
import sys

import pytest

import glinfer
from glinfer.errors import BackendError, DeviceLostError
from support.drivers import NEGATE, X, functions_of, printed_by, require_mesa
from support.environment import BACKENDS, require

opengl = pytest.importorskip("glinfer_opengl")
RESET_NOTIFICATION_STRATEGY, LOSE_CONTEXT_ON_RESET, GUILTY_CONTEXT_RESET = 0x8256, 0x8252, 0x8253
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only EGL has several devices")


@pytest.fixture(params=[name for name in BACKENDS if name not in ("numpy", "vulkan", "wgpu")])
def gl_backend(request):
    return require(request.param)


@pytest.mark.skipif(sys.platform == "darwin", reason="CGL has no reset notification")
def test_the_context_is_one_that_the_driver_tells_of_a_reset(gl_backend):
    with glinfer.InferenceSession(NEGATE, gl_backend) as session:
        gl = functions_of(session)
        assert session._context.device.call(lambda: gl.integer(RESET_NOTIFICATION_STRATEGY)) == LOSE_CONTEXT_ON_RESET


@pytest.mark.skipif(sys.platform == "darwin", reason="CGL has no reset notification")
@pytest.mark.parametrize("reading", ["run", "numpy"])
def test_a_reset_during_the_last_wait_is_seen_before_results_are_handed_out(gl_backend, monkeypatch, reading):
    with glinfer.InferenceSession(NEGATE, gl_backend) as session:
        (kept,) = session.run(None, X, keep_on_device=["y"])
        session.run(None, X)
        gl, statuses = functions_of(session), []
        waits = "ClientWaitSync" if gl_backend in ("gl", "gles") else "ReadPixels"
        wait = getattr(gl, waits)
        # There is no GL error, and the status is given once, as for a reset that is already over.
        monkeypatch.setattr(gl, waits, lambda *arguments: (wait(*arguments), statuses.append(GUILTY_CONTEXT_RESET))[0])
        monkeypatch.setattr(gl, "GetGraphicsResetStatus", lambda: statuses.pop() if statuses else 0)
        with pytest.raises(DeviceLostError):
            kept.numpy() if reading == "numpy" else session.run(None, X)
        monkeypatch.undo()
        with pytest.raises(DeviceLostError):
            session.run(None, X)


RESET = """
for reading in ("run", "numpy"):
    session = glinfer.InferenceSession(NEGATE, sys.argv[1])
    (kept,) = session.run(None, X, keep_on_device=["y"])
    print(outcome(lambda: session.run(None, X)))
    time.sleep(0.05)  # a context is reset if it is older than the file
    open(os.environ["LP_CONTEXT_RESET_FILE"], "w").close()
    time.sleep(0.05)
    print(outcome(kept.numpy if reading == "numpy" else lambda: session.run(None, X)))
"""


def test_a_reset_by_the_driver_itself_ends_the_session_and_a_new_one_works(gl_backend, tmp_path):
    release = re.search(r"Mesa (\d+)\.(\d+)", require_mesa(gl_backend).driver)
    if (int(release[1]), int(release[2])) < (26, 2):
        pytest.skip("it takes Mesa 26.2 to emulate a GPU reset")
    printed = printed_by(RESET, gl_backend, LP_CONTEXT_RESET_FILE=str(tmp_path / "reset"))
    assert printed == ["[-1.0, -2.0]", "DeviceLostError"] * 2


@on_linux
def test_the_variables_of_other_gl_libraries_change_nothing():
    from glinfer_wgpu_gl._runtime.gl.contexts import devices

    require("gl")
    code = "from glinfer_wgpu_gl._runtime.gl.contexts import devices; print(devices('gl'))"
    assert printed_by(code, GLCONTEXT_DEVICE_INDEX="0", PYOPENGL_PLATFORM="osmesa") == [str(devices("gl"))]


@on_linux
def test_a_driver_that_lists_no_device_is_opened_through_its_default_display():
    require_mesa("gles")
    code = """
from glinfer_opengl import _egl
_egl._devices = list
print(outcome(lambda: glinfer.InferenceSession(NEGATE, "gles").run(None, X)))
"""
    assert printed_by(code, EGL_PLATFORM="surfaceless") == ["[-1.0, -2.0]"]


@pytest.mark.parametrize(
    ("kinds", "left_open"),
    [(["software", None, "integrated"], [2]), (["discrete", "discrete", "software"], []), (["software"], [0])],
)
def test_listing_leaves_open_only_a_device_that_is_the_obvious_choice(monkeypatch, kinds, left_open):
    from glinfer.backend import DeviceInfo
    from glinfer_opengl import _devices

    opened = []

    class Card:
        lost = False

        def __init__(self, index, worker):
            if kinds[index] is None:
                raise BackendError("it has no driver")
            self.info = DeviceInfo("made up", index, "a card", kinds[index])
            opened.append(index)

        def close(self):
            opened.remove(self.info.index)

    monkeypatch.setattr(_devices, "_open", {})
    monkeypatch.setattr(_devices, "_listed", {})
    listed = opengl.listed_devices("made up", lambda: len(kinds), Card)
    assert [info.kind for info in listed] == [kind for kind in kinds if kind] and opened == left_open
    _devices._close_all()
