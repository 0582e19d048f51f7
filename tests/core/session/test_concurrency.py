"""Threads, event loops, forks, spawned workers, Ctrl-C and exit."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import glinfer
from support.environment import BACKENDS, why_missing
from support.models import make_model, noise

THREADS = 8
W = noise(4, 3)
MODEL = make_model("y = MatMul(x, w)", {"x": ("float32", ["n", 4])}, {"w": W})


def assert_right(session, seed, rows=2):
    x = noise(rows, 4, seed=seed)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ W, atol=1e-5)


def together(function, count=THREADS):
    barrier = threading.Barrier(count)

    def work(number):
        barrier.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_threads_share_a_session(backend):
    with glinfer.InferenceSession(MODEL, backend) as session:
        together(lambda thread: [assert_right(session, 100 * thread + n, rows=4 + thread) for n in range(10)])


def test_threads_have_a_session_each_which_others_use_and_drop(backend):
    def make(thread):
        session = glinfer.InferenceSession(MODEL, backend)
        assert_right(session, thread)
        return session

    sessions = together(make)
    together(lambda thread: assert_right(sessions.pop(), thread))
    assert_right(make(0), 1)


def test_closing_while_others_run(backend):
    session = glinfer.InferenceSession(MODEL, backend)

    def work(thread):
        if thread == 0:
            assert_right(session, 0)
            return session.close()
        with pytest.raises(glinfer.GlinferError, match="the session is closed"):
            while True:
                assert_right(session, thread)

    together(work, 4)


def test_backends_feed_each_other_from_threads_in_both_directions():
    names = [name for name in BACKENDS if not why_missing(name)]
    model = make_model("y = Neg(x)", {"x": W})
    sessions = [glinfer.InferenceSession(model, name) for name in names]

    def work(thread):
        value = W
        for session in (sessions if thread % 2 else sessions[::-1]) * 10:
            (value,) = session.run(None, {"x": value}, keep_on_device=["y"])
        np.testing.assert_allclose(value.numpy(), W, rtol=1e-6)

    together(work, 4)


def test_the_applications_own_gl_context_is_left_alone(backend):
    moderngl = pytest.importorskip("moderngl")
    if reason := why_missing("gl33"):
        pytest.skip(reason)

    def application(_):
        context = moderngl.create_standalone_context(**({"backend": "egl"} if sys.platform == "linux" else {}))
        target = context.simple_framebuffer((2, 2))
        target.use()
        with glinfer.InferenceSession(MODEL, backend) as session:
            for red in (0, 1):
                assert_right(session, red)
                context.clear(red, 1, 0)
                assert target.read() == bytes([255 * red, 255, 0] * 4)
        assert context.error == "GL_NO_ERROR"
        context.release()

    together(application, 1)


def test_run_async_leaves_the_loop_free(backend):
    loop_ran = threading.Event()
    x = noise(2, 4)

    def wait_for_the_loop(*_):
        assert loop_ran.wait(60)

    async def main(session):
        runs = asyncio.gather(*(session.run_async(None, {"x": n * x}) for n in range(3)))
        await asyncio.sleep(0.01)
        loop_ran.set()
        for n, (y,) in enumerate(await runs):
            np.testing.assert_allclose(y, n * x @ W, atol=1e-5)
        with pytest.raises(glinfer.GlinferError, match="'x'"):
            await session.run_async(None, {})

    with glinfer.InferenceSession(MODEL, backend) as session:
        session._context.watcher = wait_for_the_loop
        asyncio.run(main(session))


@pytest.fixture(scope="module")
def spawned():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_a_spawned_worker_opens_a_pickled_session(backend, spawned):
    with glinfer.InferenceSession(MODEL, backend) as session:
        assert_right(session, 0)
        x = noise(2, 4)
        np.testing.assert_allclose(spawned.submit(session.run, None, {"x": x}).result(120)[0], x @ W, atol=1e-5)


LIFE = """
import faulthandler, os, signal, sys, threading, warnings
import numpy as np
import glinfer

faulthandler.dump_traceback_later(100, exit=True)
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads
path, backend, *others = sys.argv[1:]
session = glinfer.InferenceSession(path, backend)
feed = {"x": np.ones((2, 4), np.float32)}
(first,) = session.run(None, feed)


def attempt(what, get_session):
    try:
        print(what, "works" if np.array_equal(get_session().run(None, feed)[0], first) else "wrong", flush=True)
    except glinfer.GlinferError as error:
        print(what, "says spawn" if "spawn" in str(error) else error, flush=True)


def fork(what):
    if os.fork() == 0:
        signal.alarm(60)
        attempt(what, lambda: session)
        for other in others:  # they may share a driver with the parent's backend
            attempt("new", lambda: glinfer.InferenceSession(path, other))
        session.close()
        os._exit(0)
    assert os.wait()[1] == 0


fork("idle")
others = [backend]

running, forked = threading.Event(), threading.Event()
session._context.watcher = lambda *_: (running.set(), forked.wait())
thread = threading.Thread(target=session.run, args=(None, feed))
thread.start()
running.wait()
fork("busy")
forked.set()
thread.join()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background ignores it
session._context.watcher = lambda *_: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
try:
    session.run(None, feed)
    threading.Event().wait(10)
except KeyboardInterrupt:
    session._context.watcher = None
    attempt("interrupted", lambda: session)


def run_until_exit():
    try:
        while True:
            session.run(None, feed)
            running.set()
    except glinfer.GlinferError:
        pass


kept = session.run(None, feed, keep_on_device=["y"])
running.clear()
threading.Thread(target=run_until_exit, daemon=True).start()
running.wait()


def outlive_the_main_thread():
    if sys.version_info[:2] != (3, 12):  # whose first releases cannot start a thread by then
        threading.main_thread().join()
    attempt("late", lambda: glinfer.InferenceSession(path, backend))


late = threading.Thread(target=outlive_the_main_thread)
late.start()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
def test_forks_ctrl_c_and_exit(backend, backends, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    command = [sys.executable, "-c", LIFE, tmp_path / "model.onnx", backend]
    command += backends[:1] if backend == "numpy" else backends
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Traceback" not in done.stderr and "Exception" not in done.stderr, done.stderr
    outcomes = [line.split(" ", 1) for line in done.stdout.splitlines()]
    assert [what for what, _ in outcomes] == ["idle", *["new"] * len(command[5:]), "busy", "new", "interrupted", "late"]
    assert {outcome for _, outcome in outcomes} <= {"works", "says spawn"}
    assert [dict(outcomes)[what] for what in ("busy", "interrupted", "late")] == ["says spawn", "works", "works"]


APPLICATION_FORKS = """
import os, signal, sys, warnings
warnings.simplefilter("ignore", DeprecationWarning)
import moderngl, numpy, onnx, wgpu


def in_a_child(work):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            work()
            print("works", flush=True)
        except Exception as error:
            print("spawn" if "spawn" in str(error) else repr(error), flush=True)
        os._exit(0)
    os.wait()


def open_gpu():
    if sys.argv[2] == "wgpu":
        return wgpu.gpu.request_adapter_sync().request_device_sync()
    return moderngl.create_standalone_context(backend="egl")


def run(own=None):
    import glinfer
    glinfer.InferenceSession(*sys.argv[1:]).run(None, {"x": numpy.ones((2, 4), "f")})


in_a_child(lambda: run(open_gpu()))
own = open_gpu()
in_a_child(run)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that it was forked")
def test_a_fork_after_the_application_opened_the_gpu(compute_backend, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    command = [sys.executable, "-c", APPLICATION_FORKS, tmp_path / "model.onnx", compute_backend]
    assert subprocess.check_output(command, text=True, timeout=200).split() == ["works", "spawn"]
