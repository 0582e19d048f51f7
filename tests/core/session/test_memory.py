"""Memory levels off, and is given back. GLINFER_TEST_SOAK=1 takes the counts of a long-lived server."""

import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest

import glinfer
from support.environment import SOAK
from support.models import make_model, noise

RUNS, SHAPES, SESSIONS = (10_000, 1_000, 200) if SOAK else (200, 60, 10)
W = noise(8, 200)
MODEL = make_model("a = MatMul(x, w) y = Relu(a)", {"x": ("float32", ["n", 8])}, {"w": W})
X = noise(4, 8)
#: Python's own caches move by a few blocks. A leak is at least one for each repetition.
NOISE_BLOCKS = 50


def live_objects(device):
    return {key: count for key, count in device.describe().items() if key.startswith("live")}


def holdings(session):
    """The session's bytes on the device, the device's live objects, and Python's live allocations."""
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    device = session._context.device
    device.call(lambda: None)  # what a close has queued may queue more
    on_device = device.call(lambda: (device.memory()[0], live_objects(device)))
    return on_device, sys.getallocatedblocks()


def test_runs_hold_nothing(backend):
    def repeat(count):
        for n in range(count):
            session.run(None, {"x": X}, keep_on_device=["y"] * (n % 2))
        return holdings(session)

    with glinfer.InferenceSession(MODEL, backend) as session:
        before, after = repeat(50), repeat(RUNS)
    assert after[0] == before[0]
    assert after[1] < before[1] + NOISE_BLOCKS


def test_shapes_level_off(backend):
    def sweep(rows):
        for n in rows:
            x = noise(n, 8)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], np.maximum(x @ W, 0), atol=1e-4)
        return holdings(session)

    rows = range(SHAPES + 16, 16, -1)
    with glinfer.InferenceSession(MODEL, backend) as session:
        before, after = sweep(rows[::2]), sweep(rows[1::2])
        assert session._context.plans_made <= 6
    # A pool may keep a spare allocation or two. One for each shape would be many times the whole.
    assert after[0][0] <= 1.5 * before[0][0]
    # What is remembered about each shape is a few tuples, in caches of bounded size.
    assert after[1] < before[1] + 5_000


def test_dropped_sessions_hold_nothing(backend):
    def repeat(count):
        for n in range(count):
            session = glinfer.InferenceSession(MODEL, backend)
            session.run(None, {"x": X})
            if n % 2:
                session.close()
        del session
        return holdings(witness), threading.active_count()

    with glinfer.InferenceSession(MODEL, backend) as witness:
        (before, threads_before), (after, threads_after) = repeat(4), repeat(SESSIONS)
    assert (after[0], threads_after) == (before[0], threads_before)
    assert after[1] < before[1] + 4 * NOISE_BLOCKS


BRANCHES = "then_branch = t () => (u) { u = MatMul(x, w) }, else_branch = e () => (v) { v = Neg(x) }"


@pytest.mark.parametrize("closed", [True, False])
def test_memory_is_freed_without_the_collector(backend, closed):
    model = make_model(f"n = NonZero(x) y0 = Neg(n) y = If(c) <{BRANCHES}>", {"x": X, "c": np.array(True)}, {"w": W})
    session = glinfer.InferenceSession(model, backend)
    witness, device = glinfer.InferenceSession(MODEL, backend), session._context.device
    weight = weakref.ref(session._graph.constants["w"])
    gc.disable()
    try:
        session.run(None, {"x": X, "c": True})
        if closed:
            session.close()
        else:
            del session
        assert witness._context.device.call(lambda: device.memory()[0]) == 0
        assert weight() is None
    finally:
        gc.enable()


def test_choices_of_outputs_are_forgotten():
    model = make_model(" ".join(f"y{n} = Neg(x)" for n in range(6)), {"x": X})
    session = glinfer.InferenceSession(model, "numpy")
    choices = list(itertools.permutations([f"y{n}" for n in range(6)], 2))
    for names in choices:
        np.testing.assert_array_equal(session.run(names, {"x": X}), [-X, -X])
    assert len(session._runners) < len(choices) / 2
