"""Loading and planning take work in proportion to the graph, and absurd constants are refused before they exist."""

import sys
import tracemalloc

import numpy as np
import pytest

import glinfer
from glinfer import ir
from glinfer.errors import ModelError
from support.environment import SOAK
from support.models import assert_close, make_model, noise, onnxruntime_run

X = noise(4, 6)
CONSTANTS = {
    "c": noise(4, 6, seed=1),
    "half": np.float32(0.5),
    "wide": [4, 6],
    "tall": [8, 3],
    "one": [1],
}
#: The graph's beginning, which makes v0; a rung, from {a} to {b}; and the end, from {a} to y.
CHAIN = "t{b} = Tanh({a}) {b} = Add(t{b}, half)"
LADDER = "l{b} = Neg({a}) r{b} = Tanh({a}) m{b} = Max(l{b}, r{b}) {b} = Sub(m{b}, half)"
VIEWS = "t{b} = Transpose({a}) {b} = Reshape(t{b}, wide)"
VIEW_LADDER = "t{b} = Transpose({a}) l{b} = Reshape(t{b}, wide) s{b} = Sub(l{b}, {a}) {b} = Mul(s{b}, half)"
SHAPES = {
    "chain": ("v0 = Neg(x)", CHAIN, "y = Neg({a})"),
    "ladder": ("v0 = Neg(x)", LADDER, "y = Neg({a})"),
    "chain of views": ("v0 = Neg(x)", VIEWS, "y = Neg({a})"),
    "ladder of views": ("v0 = Neg(x)", VIEW_LADDER, "y = Neg({a})"),
    "chain of constants": ("v0 = Neg(c)", CHAIN, "y = Add({a}, x)"),
    "ladder of constants": ("v0 = Neg(c)", LADDER, "y = Add({a}, x)"),
    "ladder of constant views": ("v0 = Neg(c)", VIEW_LADDER, "y = Add({a}, x)"),
    "constants that are each used": (
        "kv0 = Neg(c) v0 = Neg(x)",
        "k{b} = Tanh(k{a}) {b} = Max({a}, k{b})",
        "y = Neg({a})",
    ),
    "ladder of shapes": (
        "v0 = Shape(x)",
        "l{b} = Add({a}, one) r{b} = Sub({a}, one) m{b} = Min(l{b}, r{b}) {b} = Add(m{b}, one)",
        "y = Reshape(x, {a})",
    ),
    "one value read everywhere": ("v0 = Neg(x)", "t{b} = Tanh({a}) {b} = Add(t{b}, v0)", "y = Neg({a})"),
}


def build(shape, nodes):
    first, rung, last = SHAPES[shape]
    rungs = nodes // rung.count("=")
    lines = [first, *(rung.format(a=f"v{n}", b=f"v{n + 1}") for n in range(rungs)), last.format(a=f"v{rungs}")]
    model = make_model("\n".join(lines), {"x": X}, CONSTANTS)
    return model, onnxruntime_run(model, {"x": X})[0]


def expression_size(step):
    parts = [step.primitive, *step.operands.values(), step.epilogue]
    return len(ir.walk(*(part.body for part in parts if isinstance(part, ir.Map | ir.Reduce))))


def measure(shape, nodes):
    """The Python calls made to load and run a graph, and the size of its largest step."""
    model, want = build(shape, nodes)
    calls, steps = 0, []

    def count(*_):
        nonlocal calls
        calls += 1

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        session = glinfer.InferenceSession(model, backend="numpy")
        session._context.watcher = lambda plan, *_: steps.extend(plan.schedule.steps if plan.schedule else ())
        got = session.run(None, {"x": X})
    finally:
        sys.settrace(tracer)
    assert_close(got, [want], 1e-4)
    return calls, max(map(expression_size, steps), default=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_work_is_linear_and_steps_are_bounded(shape):
    measure(shape, 8)
    (small, _), (large, largest_step) = measure(shape, 100), measure(shape, 300)
    assert large < 3 * small * 1.25
    assert largest_step < 600


@pytest.mark.parametrize("shape", ["chain", "ladder of constants"])
def test_a_graph_deeper_than_the_recursion_limit(shape):
    assert measure(shape, 3 * sys.getrecursionlimit() // 2)[1] < 600


@pytest.mark.parametrize("shape", ["chain", "ladder"])
def test_memory_is_linear(shape):
    def peak(nodes):
        model, _ = build(shape, nodes)
        tracemalloc.start()
        try:
            glinfer.InferenceSession(model, "numpy").run(None, {"x": X})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = (2_000, 20_000) if SOAK else (100, 300)
    peak(4)
    # The process's table of expressions is reallocated now and then, at a size that earlier tests decide.
    assert min(peak(many), peak(many)) < 1.5 * many / few * min(peak(few), peak(few))


@pytest.mark.parametrize("shape", ["chain", "ladder"] if SOAK else ["ladder"])
def test_shaders_stay_short(backend, shape):
    model, want = build(shape, 20_000 if SOAK else 700)
    shaders = []
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        session._context.watcher = lambda plan, *_: shaders.extend(plan.executable.sources())
        assert_close(session.run(None, {"x": X}), [want], 1e-4)
    assert all(len(text) < 20_000 for *_, text in shaders)
    assert len(shaders) > 1 or backend == "numpy"


HUGE = 2**20


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("big = ConstantOfShape(shape)", {"shape": [HUGE, HUGE]}),
        ("big = ConstantOfShape(shape)", {"shape": [HUGE, 1000]}),
        ("big = Expand(x, shape)", {"shape": [HUGE, HUGE, 1]}),
        ("big = Expand(c, shape)", {"shape": [2**62, 2**62], "c": np.float32(1)}),
        ("big = Tile(c, repeats)", {"repeats": [HUGE, HUGE], "c": noise(2, 2)}),
        ("big = Range(start, end, step)", {"start": 0, "end": 2**40, "step": 1}),
        ("big = Range(start, end, step)", {"start": np.float32(0), "end": np.float32(1), "step": np.float32(1e-12)}),
        ("big = RandomNormal<shape=[100000, 100000]>()", {}),
    ],
)
def test_an_absurd_constant_is_refused_before_it_is_made(body, constants):
    model = make_model(f"{body} y = ReduceMax(big)", {"x": noise(1)}, constants)
    session = glinfer.InferenceSession(model, backend="numpy")
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"'big'.*too large"):
            session.run(None, {"x": noise(1)})
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "shape"),
    [("y = Reshape(x, shape)", [1] * 100), ("wide = Expand(x, shape) y = SplitToSequence(wide)", [10**8])],
)
def test_absurd_counts_of_axes_or_parts_are_refused(body, shape):
    with pytest.raises(ModelError, match=r"'y'.*the limit is"):
        glinfer.InferenceSession(make_model(body, {"x": noise(1)}, {"shape": shape}), "numpy").run(None, {"x": [1]})
