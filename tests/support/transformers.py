"""Small transformers, in the forms that exporters write."""

import numpy as np

from support.models import make_model, noise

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
