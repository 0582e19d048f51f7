"""Models that apply many operators to awkward numbers, each with NumPy's answer. They run in a browser too."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from glinfer.dtypes import BFLOAT16
from support.models import make_model

f32 = np.float32
TINY, HUGE = np.finfo(f32).smallest_normal, np.finfo(f32).max


class Row(NamedTuple):
    """`text` computes `r` from the feeds; its other values begin with @. Floats may be `ulps` from `want`."""

    text: str
    want: np.ndarray
    ulps: float = 0


class Table(NamedTuple):
    """The rows of each type are joined into one output, which takes fewer shaders."""

    feeds: dict
    rows: list
    constants: dict

    def groups(self):
        groups = {}
        for number, row in enumerate(self.rows):
            groups.setdefault(f32 if row.want.dtype.kind == "f" else row.want.dtype, {})[f"r{number}"] = row
        return list(groups.values())

    def model(self):
        lines = []
        for number, group in enumerate(self.groups()):
            lines += [re.sub(r"\br\b", name, row.text).replace("@", f"{name}_") for name, row in group.items()]
            lines.append(f"y{number} = Concat<axis=0>({', '.join(group)})")
        return make_model("\n".join(lines), self.feeds, self.constants, opset=22)

    def check(self, outputs, signed_zeros=True):
        faults = []
        for group, output in zip(self.groups(), outputs, strict=True):
            for row, got in zip(group.values(), output.reshape(len(group), -1), strict=True):
                wrong = np.flatnonzero(_differs(got, row, signed_zeros))
                for at in wrong[:3]:
                    operands = ", ".join(f"{name} = {values[at]!r}" for name, values in self.feeds.items())
                    faults.append(f"{row.text} with {operands}: {got[at]!r}, not {row.want[at]!r} ({len(wrong)} wrong)")
        assert not faults, "\n".join(faults)


@np.errstate(all="ignore")
def _differs(got, row, signed_zeros):
    if row.want.dtype.kind != "f":
        assert got.dtype == row.want.dtype
        return got != row.want
    nearest = row.want.astype(f32)
    close = np.abs(got - row.want) <= row.ulps * np.spacing(np.minimum(np.abs(nearest), HUGE / 2))
    flushed = (np.abs(row.want) < TINY) & (np.abs(got) <= TINY)
    wrong_zero = (row.want == 0) & ((got != 0) | signed_zeros & (np.signbit(got) != np.signbit(nearest)))
    return wrong_zero | ~(close | flushed | (got == nearest) | np.isnan(got) & np.isnan(nearest))


def _floats(seed, *extra):
    """Every magnitude, but for the subnormal ones, which a device may flush."""
    rng = np.random.default_rng(seed)
    anywhere = rng.choice([-1, 1], 600) * 2 ** rng.uniform(-125.9, 127.9, 600)
    ordinary = rng.standard_normal(900) * 10 ** rng.uniform(-2, 2, 900)
    near_one = 1 + rng.standard_normal(200) * 10 ** rng.uniform(-7, -1, 200)
    return np.concatenate([*extra, anywhere, ordinary, near_one]).astype(f32)


def _both_signs(*values):
    return np.concatenate([f32(values), -f32(values)])


_EDGES = _both_signs(0, 1e-6, 0.5, 1, 1.5, 2, 2.5, 3, 10, 1000, 2**23 + 1, 1e38, TINY, HUGE, np.inf, np.nan)
_FUNCTIONS = {
    "Exp": np.exp, "Log": np.log, "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos,
    "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh,
    "Atanh": np.arctanh, "Erf": np.vectorize(math.erf), "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip


def functions():
    near_overflow = _both_signs(44, 87.3, 88.7, 89.3, 104)
    # The last is the float that lies nearest to a multiple of pi / 2.
    angles = np.concatenate([np.arange(1, 40000, 97) * np.pi / 2, [1e6, 16367173 * 2.0**72]])
    a = _floats(0, _EDGES, near_overflow, angles)
    wide = a.astype(np.float64)
    rows = [Row(f"r = {name}(a)", function(wide), 6) for name, function in _FUNCTIONS.items()]
    rows.append(Row("r = Sqrt(a)", np.sqrt(wide), 1))
    return Table({"a": a}, rows, {})


def rounding():
    halves = np.arange(-20, 20) / 2
    ties = _both_signs(0.49999997, 65504, 65519.996, 65520, 2049, 2051, 257, 259, 2**-25, 3 * 2**-25, 3.4e38)
    a = _floats(1, _EDGES, halves, ties)
    rows = [
        Row("r = Round(a)", np.rint(a)),
        Row("r = Floor(a)", np.floor(a)),
        Row("r = Ceil(a)", np.ceil(a)),
        Row(f"@h = Cast<to={TensorProto.FLOAT16}>(a) r = Cast<to=1>(@h)", a.astype(np.float16).astype(f32)),
        Row(f"@h = Cast<to={TensorProto.BFLOAT16}>(a) r = Cast<to=1>(@h)", a.astype(BFLOAT16).astype(f32)),
        Row("r = IsNaN(a)", np.isnan(a)),
        Row("r = IsInf(a)", np.isinf(a)),
        Row(f"r = Cast<to={TensorProto.BOOL}>(a)", a != 0),
    ]
    return Table({"a": a}, rows, {})


def arithmetic():
    a, b = _floats(2, np.repeat(_EDGES, len(_EDGES))), _floats(3, np.tile(_EDGES, len(_EDGES)))
    b[-200:] = np.linspace(-80, 80, 200) / np.log(a[-200:] + 1e-6)  # huge powers of bases near 1
    rows = [
        Row("r = Div(a, b)", a / b, 1),
        Row("r = Pow(a, b)", a.astype(np.float64) ** b.astype(np.float64), 6),
        Row("r = Mod<fmod=1>(a, b)", np.fmod(a, b)),
        Row("r = Less(a, b)", a < b),
        Row("r = GreaterOrEqual(a, b)", a >= b),
        Row("@less = Less(a, b) r = Not(@less)", ~(a < b)),
        Row("@most = Max(a, b) r = IsNaN(@most)", np.isnan(a) | np.isnan(b)),
        Row("@least = Min(a, b) r = IsNaN(@least)", np.isnan(a) | np.isnan(b)),
    ]
    return Table({"a": a, "b": b}, rows, {})


def exact_results():
    """Quantization rounds a quotient that is near a tie, and a cast truncates a root or a power."""
    rng = np.random.default_rng(4)
    b = (10 ** rng.uniform(-4, 2, 3000)).astype(f32)
    a = ((rng.integers(-128, 128, 3000) + 0.5) * b).astype(f32)
    base, power = f32(np.arange(3000) % 15 + 1), f32(np.arange(3000) % 7)
    whole = f32(np.arange(3000))
    rows = [
        Row("r = Div(a, b)", a / b),
        Row("r = Div(a, scale)", a / f32(0.0371)),
        Row("r = Div(a, eight)", a / f32(-8)),
        Row("r = Pow(base, power)", f32(base.astype(int) ** power.astype(int))),
        Row("r = Sqrt(square)", whole),
    ]
    feeds = {"a": a, "b": b, "base": base, "power": power, "square": whole**2}
    return Table(feeds, rows, {"scale": f32(0.0371), "eight": f32(-8)})


def tempting_algebra():
    """A compiler that treats floats as real numbers gets each of these wrong."""
    a = _both_signs(0.3, 1.7, 1e-6, 1e30, np.inf, np.nan)
    magic = f32(1.5 * 2**23)
    rows = [
        Row("r = Mul(a, zero)", a * f32(0)),
        Row("r = Sub(a, a)", a - a),
        Row("@up = Add(a, magic) r = Sub(@up, magic)", a + magic - magic),
        Row("@n = Floor(a) @rest = Sub(magic, @n) r = Add(@rest, @n)", magic - np.floor(a) + np.floor(a)),
        Row("@n = Sign(a) @rest = Sub(@n, one) r = Add(a, @rest)", a + (np.sign(a) - 1)),
        Row("r = Min(a, lowest)", np.minimum(a, -HUGE)),
        Row("r = Add(a, infinity)", a + np.inf),
        Row("r = Equal(a, a)", ~np.isnan(a)),
    ]
    return Table(
        {"a": a}, rows, {"zero": f32(0), "one": f32(1), "magic": magic, "lowest": -HUGE, "infinity": f32(np.inf)}
    )


def _dividing(a, b):
    return [
        Row("r = Div(a, b)", (a - np.fmod(a, b)) // b),
        Row("r = Mod(a, b)", np.mod(a, b)),
        Row("r = Mod<fmod=1>(a, b)", np.fmod(a, b)),
    ]


def _cast(a, dtype):
    return Row(f"r = Cast<to={helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(a)", a.astype(dtype))


def small_integers():
    """Within 2^24, where every backend is exact."""
    rng = np.random.default_rng(5)
    b = np.concatenate([np.arange(-300, 300), rng.integers(-4096, 4096, 600)])
    a = b * rng.integers(-4095, 4096, 1200) + rng.integers(-1, 2, 1200)
    rows = [*_dividing(a, b), Row("r = Abs(a)", np.abs(a)), _cast(a, np.int8), _cast(a, f32)]
    narrow = "@a = Cast<to=6>(a) @b = Cast<to=6>(b) @size = Abs(@a)"
    rows.append(Row(f"{narrow} r = Sub(@b, @size)", np.int32(b - np.abs(a))))
    return Table({"a": a, "b": b}, rows, {})


def integers(dtype):
    """The whole range of a type, where results wrap."""
    rng, limits = np.random.default_rng(6), np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, -1, -2, 2**32, 2**40 + 2**16 + 1]).astype(dtype)
    edges = np.concatenate([small, np.array([limits.min, limits.max], dtype)])
    anywhere = rng.integers(limits.min, limits.max, (2, 300), dtype) >> rng.integers(0, limits.bits, (2, 300), dtype)
    a = np.concatenate([np.repeat(edges, len(edges)), anywhere[0]])
    b = np.concatenate([np.tile(edges, len(edges)), anywhere[1]])
    results = {"Add": a + b, "Sub": a - b, "Mul": a * b, "Min": np.minimum(a, b), "BitwiseXor": a ^ b, "Less": a < b}
    rows = [Row(f"r = {name}(a, b)", want) for name, want in results.items()]
    rows += [*_dividing(a, b), Row("r = Abs(a)", np.abs(a)), _cast(a, f32)]
    if limits.min == 0:
        rows.append(Row('r = BitShift<direction="LEFT">(a, b)', a << b))
        rows.append(Row('r = BitShift<direction="RIGHT">(a, b)', a >> b))
    elif limits.bits >= 32:
        rows.append(Row("@power = BitwiseAnd(b, most) r = Pow(a, @power)", a ** (b & limits.max)))
    return Table({"a": a, "b": b}, rows, {"most": dtype(limits.max)})


def truncation():
    a = _floats(7, _both_signs(0.9, 1.7, 2**31, 2**32, 2**62))
    a = a[np.abs(a) < 2**63]
    return Table({"a": a}, [_cast(a, np.int64)], {})


#: What every backend computes, and what needs real integers.
EVERYWHERE = {
    make.__name__: make for make in (functions, rounding, arithmetic, exact_results, tempting_algebra, small_integers)
}
WIDE = {"truncation": truncation} | {
    dtype.__name__: functools.partial(integers, dtype) for dtype in (np.int8, np.int32, np.uint32, np.int64, np.uint64)
}


@functools.cache
def table(name):
    with np.errstate(all="ignore"):
        return (EVERYWHERE | WIDE)[name]()
