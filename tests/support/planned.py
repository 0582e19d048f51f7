"""Runs a model on the numpy backend with its fused primitives left whole, to see what the planner made of it."""

from collections import Counter
from unittest import mock

import glinfer
from glinfer import tensor as T
from support.models import assert_close, make_model, onnxruntime_run


def schedules_of(model, feeds, tolerance=1e-5, oracle=onnxruntime_run):
    """The schedule of each plan of a run, whose results must be those of the oracle."""
    schedules = []
    with (
        # A primitive with an `evaluate` of its own is one step, even if that only defers to the expansion.
        mock.patch.object(T.Norm, "evaluate", lambda *_: None),
        mock.patch.object(T.Softmax, "evaluate", lambda *_: None),
        mock.patch.object(T.Attention, "evaluate", lambda *_: None),
        glinfer.InferenceSession(model, backend="numpy", host_fallback=False) as session,
    ):
        session._context.watcher = lambda plan, *_: schedules.append(plan.schedule)
        assert_close(session.run(None, feeds), oracle(model, feeds), tolerance)
    return schedules


def schedule_of(body, feeds, constants=None, opset=17, tolerance=1e-5):
    (schedule,) = schedules_of(make_model(body, feeds, constants, opset), feeds, tolerance)
    return schedule


def count_steps(schedule):
    return Counter(type(step.primitive).__name__ for step in schedule.steps)


def constant_bytes(schedule):
    """The bytes that a schedule's constants need, where a sub-byte type is packed."""
    bits = {"uint2": 2, "int2": 2, "uint4": 4, "int4": 4}
    return sum(x.size * bits.get(x.source.dtype.name, 8 * x.source.dtype.itemsize) for x in schedule.constants) / 8
