"""The fragment backends under faults, which are injected at the driver's boundary, and their use of memory."""

import gc
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import glinfer
from glinfer.errors import BackendError, DeviceLostError
from support.environment import ROOT, require
from support.fragment_plans import IMAGE, network_session, on_one_backend
from support.models import make_model, noise

pytest.importorskip("glinfer_webgl_compat")
OUT_OF_MEMORY, CONTEXT_LOST = 0x0505, 0x0507


def functions_of(session):
    return session._context.device._context.driver.gl


def fail(patch, gl, call, error, after=0):
    """Make a call do nothing and set an error, once it has been made `after` times."""
    real, get_error, errors, made = getattr(gl, call), gl.GetError, [], []

    def failing(*arguments):
        made.append(call)
        return real(*arguments) if len(made) <= after else errors.append(error)

    patch.setattr(gl, call, failing)
    patch.setattr(gl, "GetError", lambda: errors.pop() if errors else get_error())


def counted(patch, gl, *calls):
    counts = Counter()
    for call in calls:
        real = getattr(gl, call)
        patch.setattr(gl, call, lambda *arguments, call=call, real=real: (counts.update([call]), real(*arguments))[1])
    return counts


@pytest.fixture
def right(fragment_backend):
    with network_session(fragment_backend) as session:
        return session.run(None, IMAGE)


@pytest.mark.parametrize(("call", "after"), [("TexImage2D", 1), ("TexImage2D", 6), ("DrawArrays", 2)])
def test_out_of_memory_names_the_node_and_the_session_recovers(fragment_backend, right, monkeypatch, call, after):
    with network_session(fragment_backend) as session:
        with monkeypatch.context() as patch, pytest.raises(BackendError, match=r"out of memory .*(Conv|Gemm|Pool) '"):
            fail(patch, functions_of(session), call, OUT_OF_MEMORY, after)
            session.run(None, IMAGE)
        np.testing.assert_array_equal(session.run(None, IMAGE), right)


@pytest.mark.parametrize(("call", "words"), [("CompileShader", "compiling"), ("LinkProgram", "linking")])
def test_a_failed_shader_names_the_node(fragment_backend, monkeypatch, call, words):
    feeds = {"x": np.ones(3, np.float32)}
    model = make_model("y = Mul(x, k)", feeds, {"k": np.float32(len(call) + 0.125)})  # a shader that is not cached
    with glinfer.InferenceSession(model, backend=fragment_backend) as session:
        with monkeypatch.context() as patch, pytest.raises(BackendError, match=f"{words} the shader for Mul 'y'"):
            patch.setattr(functions_of(session), call, lambda name: None)
            session.run(None, feeds)
        assert session.run(None, feeds)[0].tolist() == [len(call) + 0.125] * 3


@on_one_backend
@pytest.mark.parametrize("call", ["DrawArrays", "ReadPixels"])
def test_a_lost_context_kills_its_sessions_and_a_new_one_works(fragment_backend, monkeypatch, call):
    feeds = {"x": np.float32([1, 2])}
    model = make_model("y = Neg(x)", feeds)
    first, second = (glinfer.InferenceSession(model, backend=fragment_backend) for _ in range(2))
    (kept,) = first.run(None, feeds, keep_on_device=["y"])
    with monkeypatch.context() as patch, pytest.raises(DeviceLostError, match="lost"):
        fail(patch, functions_of(first), call, CONTEXT_LOST)
        first.run(None, feeds)
    with glinfer.InferenceSession(model, backend=fragment_backend) as fresh:
        assert fresh.run(None, feeds)[0].tolist() == [-1, -2]
    for use in (lambda: first.run(None, feeds), lambda: second.run(None, feeds), kept.numpy):
        with pytest.raises(DeviceLostError, match="a new one will work"):
            use()
    first.close(), second.close()


def test_closing_frees_every_texture_and_framebuffer(fragment_backend, monkeypatch):
    with network_session(fragment_backend) as other:
        gc.collect()
        other._context.device.call(lambda: None)
        kinds = ("Textures", "Framebuffers")
        counts = counted(
            monkeypatch, functions_of(other), *(verb + kind for verb in ("Gen", "Delete") for kind in kinds)
        )
        with network_session(fragment_backend) as session:
            session.run(None, IMAGE, keep_on_device=["y"])
            session.run(None, IMAGE)
            made = counts.copy()
            session.run(None, IMAGE)
            assert counts["GenTextures"] == made["GenTextures"]
        gc.collect()
        other._context.device.call(lambda: None)
    assert all(counts[f"Gen{kind}"] == counts[f"Delete{kind}"] > 0 for kind in kinds)


@on_one_backend
def test_plans_share_weights_and_idle_programs_are_bounded(fragment_backend, monkeypatch):
    from glinfer_webgl_compat._runtime import driver

    monkeypatch.setattr(driver, "IDLE_PROGRAMS", 1)
    weights = noise(128, 256)
    model = make_model("y = MatMul(x, w)", {"x": ("float32", ["rows", 128])}, {"w": weights})
    with glinfer.InferenceSession(model, backend=fragment_backend) as session:
        for rows in (1, 2, 3):
            session.run(None, {"x": noise(rows, 128)})
        device = session._context.device
        assert session._context.plans_made > 1 and device.memory()[0] < 1.5 * weights.nbytes
    programs = device.call(lambda: list(device._context.driver._programs.values()))
    assert sum(not program.users for program in programs) == 1


@on_one_backend
def test_long_work_is_flushed_in_pieces(fragment_backend, right, monkeypatch):
    from glinfer_webgl_compat._runtime import executable

    with network_session(fragment_backend) as session:
        counts = counted(monkeypatch, functions_of(session), "DrawArrays", "Flush")
        session.run(None, IMAGE)
        whole = counts["DrawArrays"]
        monkeypatch.setattr(executable, "FETCHES_PER_FLUSH", 2000)
        np.testing.assert_array_equal(session.run(None, IMAGE), right)
    assert counts["DrawArrays"] - whole > whole and counts["Flush"] > whole


@pytest.mark.parametrize(
    "x", [noise(9, 7), noise(40, 12), np.arange(63).reshape(9, 7) - 30], ids=["odd", "even", "int"]
)
def test_a_kept_output_is_fed_again_without_leaving_the_device(fragment_backend, monkeypatch, x):
    model = make_model("t = Transpose(x) y = Neg(t)", {"x": (x.dtype, ["rows", "columns"])})
    with glinfer.InferenceSession(model, backend=fragment_backend, host_fallback=False) as session:
        (once,) = session.run(None, {"x": x}, keep_on_device=["y"])
        counts = counted(monkeypatch, functions_of(session), "TexSubImage2D")
        np.testing.assert_array_equal(session.run(None, {"x": once})[0], x)
        assert not counts
    np.testing.assert_array_equal(once.numpy(), -x.T)


def test_a_true_es2_context_packs_floats_into_bytes():
    with network_session(require("webgl1")) as session:
        if "Mesa" not in session.device.driver:
            pytest.skip("only Mesa can be made to give OpenGL ES 2.0")
    code = """
from support.fragment_plans import *
print(network_session("webgl").device.driver, *target_formats(network_plan("webgl")))
print(*sorted(target_formats(network_plan("webgl", precision="float16", tolerance=5e-3))))
"""
    environment = os.environ | {"MESA_GLES_VERSION_OVERRIDE": "2.0"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tests", env=environment, text=True)
    exact, half = printed.splitlines()
    assert exact.startswith("OpenGL ES 2.0") and exact.endswith(" rgba8") and "rgba16f" not in exact
    assert half == "rgba16f rgba8"
