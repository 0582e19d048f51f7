"""Small transformers in the forms that exporters write: their steps, and their plans as the length changes."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.planned import count_steps, schedules_of

WIDTH, HEADS, LAYERS = 32, 2, 2
CONSTANTS = {
    "words": noise(50, WIDTH), "places": noise(256, WIDTH), "gain": noise(WIDTH), "shift": noise(WIDTH, seed=1),
    "zero": np.float32(0), "one": np.float32(1), "two": np.float32(2), "eps": np.float32(1e-5),
    "lowest": np.finfo(np.float32).min, "first": np.int64(0), "second": np.int64(1), "third": np.int64(2),
    "axis0": [0], "axis1": [1], "middle": [1, 2], "apart": [HEADS, WIDTH // HEADS], "together": [0, 0, -1],
    "cos": np.cos(noise(256, 8)), "sin": np.sin(noise(256, 8)), "step": np.int32(1),
    **{
        f"w{name}{layer}": noise(WIDTH, WIDTH, seed=10 * layer + n) / 6
        for layer in range(LAYERS)
        for n, name in enumerate("qkvoud")
    },
    **{f"b{name}": noise(WIDTH, seed=n + 2) for n, name in enumerate("qkvoud")},
}  # fmt: skip


def norm(x, y):
    return f"""m_{y} = ReduceMean<axes=[-1]>({x}) d_{y} = Sub({x}, m_{y}) q_{y} = Pow(d_{y}, two)
        v_{y} = ReduceMean<axes=[-1]>(q_{y}) p_{y} = Add(v_{y}, eps) s_{y} = Sqrt(p_{y}) n_{y} = Div(d_{y}, s_{y})
        g_{y} = Mul(n_{y}, gain) {y} = Add(g_{y}, shift) """


def linear(x, name):
    return f"m{name}# = MatMul({x}, w{name}#) {name}# = Add(b{name}, m{name}#) "


def in_heads(name):
    return f"""size{name}# = Shape<end=2>({name}#) shape{name}# = Concat<axis=0>(size{name}#, apart)
        split{name}# = Reshape({name}#, shape{name}#) h{name}# = Transpose<perm=[0, 2, 1, 3]>(split{name}#) """


def attend(keys, values):
    return f"""t# = Transpose<perm=[0, 1, 3, 2]>({keys}) p# = MatMul(hq#, t#) scaled# = Div(p#, two)
        s# = Add(scaled#, bias) w# = Softmax(s#) mixed# = MatMul(w#, {values})
        back# = Transpose<perm=[0, 2, 1, 3]>(mixed#) a# = Reshape(back#, together) """


def transformer(prologue, attention, inputs):
    """`prologue` makes x0 from `embedded`. `attention` makes a# from q#, k# and v#, where # is the layer."""
    body = f"embedded = Gather(words, ids) {prologue} "
    for layer in range(LAYERS):
        text = "".join(linear("x#", name) for name in "qkv") + attention + linear("a#", "o")
        text += "r# = Add(o#, x#) " + norm("r#", "n#") + linear("n#", "u") + "e# = Erf(u#) f# = Mul(u#, e#) "
        text += linear("f#", "d") + "sum# = Add(d#, n#) " + norm("sum#", f"x{layer + 1}")
        body += text.replace("#", str(layer))
    inputs = {"ids": ("int64", ["batch", "length"]), "mask": ("int64", ["batch", "total"]), **inputs}
    model = make_model(f"{body} y = Identity(x{LAYERS})", inputs, CONSTANTS, opset=17)
    model.graph.output.sort(key=lambda output: output.name)
    return model


HEADS_OF_ALL = "".join(map(in_heads, "qkv"))
CACHE = {f"past{kind}{n}": ("float32", ["batch", HEADS, "past", 16]) for kind in "kv" for n in range(LAYERS)}
ENCODER = transformer(
    """length = Shape<start=1>(ids) at = Slice(places, axis0, length) x0 = Add(embedded, at)
    wide = Unsqueeze(mask, middle) flags = Cast<to=1>(wide) hidden = Sub(one, flags) bias = Mul(hidden, lowest)""",
    HEADS_OF_ALL + attend("hk#", "hv#"),
    {},
)
DECODERS = {
    "concatenated cache": transformer(
        """cached = Shape(pastk0) past = Gather(cached, third) given = Shape(ids) length = Gather(given, second)
        total = Add(past, length) rows = Range(past, total, second) columns = Range(first, total, second)
        at = Gather(places, rows) x0 = Add(embedded, at) tall = Unsqueeze(rows, axis1)
        causal = LessOrEqual(columns, tall) wide = Unsqueeze(mask, middle) flags = Cast<to=9>(wide)
        keep = And(causal, flags) bias = Where(keep, zero, lowest)""",
        HEADS_OF_ALL + "yk# = Concat<axis=2>(pastk#, hk#) yv# = Concat<axis=2>(pastv#, hv#) " + attend("yk#", "yv#"),
        CACHE,
    ),
    "grouped query": transformer(
        """x0 = Identity(embedded) counts = ReduceSum<keepdims=0>(mask, axis1) narrow = Cast<to=6>(counts)
        last = Sub(narrow, step) given = Shape(mask) length = Gather(given, second) total = Cast<to=6>(length)""",
        """a#, yk#, yv# = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, do_rotary=1>(
            q#, k#, v#, pastk#, pastv#, last, total, cos, sin) """,
        CACHE,
    ),
}


def tokens(length, total, batch=2):
    ids = np.random.default_rng(total).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": np.ones((batch, total), np.int64)}


def test_an_encoder_layer_is_four_products_an_attention_and_two_norms():
    (schedule,) = schedules_of(ENCODER, tokens(7, 7))
    counts = count_steps(schedule)
    assert counts.pop("Map") <= 3  # the ids, the embeddings and the mask, once for all layers
    assert counts == {"MatMul": 4 * LAYERS, "Attention": LAYERS, "Norm": 2 * LAYERS}


class Work:
    """Counts a session's plans, its runs of plans and its device's compiled shaders, from now on."""

    def __init__(self, session):
        self._context, self.replays = session._context, []
        self._context.watcher = lambda loaded, *_: self.replays.append(loaded)
        self._plans, self._compiled = self._context.plans_made, self._compiled_so_far()

    def _compiled_so_far(self):
        device = self._context.device
        return 0 if device.info.kind == "host" else device.call(device.describe)["programs_compiled"]

    def assert_one_replay_for_each_of_a_hundred(self):
        assert len(self.replays) == 100
        assert self._context.plans_made - self._plans <= 5
        # A size that was printed into a shader would compile one for each run.
        new = [loaded.stage.plan.program for loaded in set(self.replays) - {self.replays[0]}]
        assert self._compiled_so_far() - self._compiled <= sum(len(program.shaders) for program in new if program)


@pytest.mark.parametrize("backend", ["numpy", "gl", "webgl2"], indirect=True)
def test_an_encoder_plans_little_for_new_lengths(backend):
    lengths = [12, 30, 21, 22, *np.random.default_rng(0).permutation(range(32, 131))]
    with glinfer.InferenceSession(ENCODER, backend=backend, host_fallback=False) as session:
        for count, length in enumerate(lengths):
            if count == 3:
                work = Work(session)
            feeds = tokens(length, length, batch=1)
            feeds["mask"][:, -3:] = 0
            got = session.run(None, feeds)
            if count % 20 == 2:
                assert_close(got, onnxruntime_run(ENCODER, feeds), 1e-4)
        work.assert_one_replay_for_each_of_a_hundred()


@pytest.mark.parametrize("backend", ["numpy", "gl", "webgl2"], indirect=True)
@pytest.mark.parametrize("form", DECODERS)
def test_a_decoder_plans_little_for_new_tokens(form, backend):
    model, cache = DECODERS[form], dict.fromkeys(CACHE, np.zeros((2, HEADS, 0, 16), np.float32))
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for count in range(103):
            if count == 3:
                work = Work(session)
            feeds = tokens(1 if count else 4, count + 4) | cache
            got = session.run(None, feeds)
            if count % 20 < 3:
                assert_close(got, onnxruntime_run(model, feeds), 1e-4)
            cache = dict(zip(CACHE, got[1:], strict=True))
        work.assert_one_replay_for_each_of_a_hundred()
