"""Runs a model on a fragment backend, checks it against onnxruntime, and shows what it was compiled to."""

import functools
from types import SimpleNamespace

import pytest

import glinfer
from support.environment import BACKENDS
from support.models import assert_close, make_model, noise, onnxruntime_run

#: Runs a test on one fragment backend, for what all three do with the same code.
on_one_backend = pytest.mark.parametrize(
    "fragment_backend", [name for name in ("webgl2", "gl33", "webgl1") if name in BACKENDS][:1], indirect=True
)

NETWORK = """
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1, b1) r = Relu(a)
    d = Conv<pads=[1,1,1,1], group=8>(r, w2) s = Add(d, r)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s) f = Flatten(p) y = Gemm(f, w3)
"""
WEIGHTS = {"w1": noise(8, 3, 3, 3), "b1": noise(8), "w2": noise(8, 1, 3, 3), "w3": noise(8 * 5 * 6, 7)}
IMAGE = {"x": noise(2, 3, 21, 23)}


class Compiled:
    """A stage's Program, in which each draw also has its shader's `source`, and its `step` is the schedule's own."""

    def __init__(self, loaded):
        program, steps = loaded.stage.plan.program, dict(enumerate(loaded.executable.steps))
        vars(self).update(vars(program))
        self.draws = [
            SimpleNamespace(**vars(draw) | {"source": program.shaders[draw.shader], "step": steps.get(draw.step)})
            for draw in program.draws
        ]


def watched(session):
    """A list that gets the Program of each plan that the session runs."""
    plans, compiled = [], functools.cache(Compiled)
    session._context.watcher = lambda loaded, *_: loaded.executable and plans.append(compiled(loaded))
    return plans


def plan_of(backend, body, feeds, constants=None, tolerance=1e-5, **options):
    model = make_model(body, feeds, constants)
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False, **options) as session:
        plans = watched(session)
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds), tolerance)
    (plan,) = plans
    return plan


def network_plan(backend, **options):
    return plan_of(backend, NETWORK, IMAGE, WEIGHTS, **options)


def network_session(backend, **options):
    model = make_model(NETWORK, IMAGE, WEIGHTS)
    return glinfer.InferenceSession(model, backend=backend, host_fallback=False, **options)


def target_formats(plan):
    return {plan.textures[target].format for draw in plan.draws for target in draw.targets}


def skip_without_float_targets(backend):
    """A texel of RGBA8 holds one float, so a true ES 2.0 context has no packed results and no tuned kernel."""
    with network_session(backend) as session:
        if not session._context.device.capabilities.float_targets:
            pytest.skip(f"{backend} cannot render to float32 here")
