"""GLSL ES 1.00, as WebGL 1 restricts it. Every integer type is an `int`, exact up to `EXACT_IN_FLOAT`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from glinfer import dtypes, ir
from glinfer.dtypes import DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Expr, Size, Sym, Tensor
from glinfer_webgl_compat._compile import stand_ins
from glinfer_webgl_compat._compile.shader import LONGEST_LOOP, Placed, Shader
from glinfer_webgl_compat._compile.storage import Storage
from glinfer_webgl_compat._program import EXACT_IN_FLOAT

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "=="}
#: For the operations that can leave the exact range, their result in floats.
_ESTIMATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "not": "-1.0 - {0}",
    "pow": "power_estimate({0}, {1})",
    "shl": "{0} * exp2(min({1}, 64.0))",
    "cast": "{0}",
}


class Es100Shader(Shader):
    """With a `flag`, the shader writes that number where an integer leaves the exact range, and nothing elsewhere."""

    library: Mapping[str, str] = {**Shader.library, **stand_ins.ES_100}

    def __init__(self, memory: Mapping[Tensor, Placed], flag: int | None = None) -> None:
        super().__init__(1, memory)
        self._flag = flag

    def type_name(self, dtype: DType) -> str:
        return "int" if dtypes.is_integer(dtype) else super().type_name(dtype)

    def literal(self, value: float, dtype: DType) -> str:
        return super().literal(value, dtypes.INT32 if dtype.kind in "iu" else dtype)

    def code(self, node: Expr, args: list[str]) -> str:
        if node.op == "const" and node.dtype.kind in "iu" and int(node.value) in dtypes.integer_range(node.dtype):
            # The identity of min or max. A model's own constants of this size were refused while it was lowered.
            return self.literal(max(-EXACT_IN_FLOAT, min(int(node.value), EXACT_IN_FLOAT)), node.dtype)
        if reason := refusal(node):
            raise UnsupportedError(reason)
        if node.op in _ESTIMATES and _may_overflow(node):
            self._watch(_ESTIMATES[node.op].format(*(f"float({arg})" for arg in args)), node.dtype)
        return super().code(node, args)

    def index_division(self, node: Expr, dividend: str) -> str:
        return f"{'floordiv' if node.op == 'index_div' else 'remainder'}_int({dividend}, {self.size(node.value)})"

    def operation(self, op: str, dtype: DType, args: list[str]) -> str:
        if dtype.kind not in "iu":
            return super().operation(op, dtype, args)
        if op in ("lt", "le", "eq"):
            return f" {_INFIX[op]} ".join(args)
        if op == "abs" and dtype.kind == "u":
            return args[0]
        if op == "shl" and dtype.itemsize < 4:
            args = [args[0], f"min_int({args[1]}, {8 * dtype.itemsize})"]
        text = f" {_INFIX[op]} ".join(args) if op in _INFIX else f"{op}_int({', '.join(args)})"
        return text if op in ("min", "max", "rem", "mod", "and", "or", "xor", "shr") else self.wrapped(text, dtype)

    def wrapped(self, text: str, dtype: DType) -> str:
        if dtype.kind not in "iu" or dtype.itemsize >= 4:
            return text
        least, greatest = dtypes.integer_range(dtype)
        return f"wrap_int({text}, {least}, {greatest - least + 1})"

    def conversion(self, op: str, source: DType, target: DType, value: str) -> str:
        if target.kind == "b":
            return super().conversion(op, source, target, value)
        return self.wrapped(f"{self.type_name(target)}({value})", target)

    @contextlib.contextmanager
    def loop(self, name: str, extent: Size) -> Iterator[None]:
        with super().loop(name, min(ir.upper_bound(extent), LONGEST_LOOP)):
            if isinstance(extent, Sym):
                self.line(f"if ({name} >= {self.size(extent)}) break;")
            yield

    def declare_position(self) -> None:
        # gl_FragCoord is mediump here. Mesa makes half floats of it, unless all of it meets a highp operand.
        self.line("vec4 fragment = gl_FragCoord * opaque.y;\nint x = int(fragment.x);\nint y = int(fragment.y);")

    def texel_number(self, storage: Storage, wanted: Expr) -> Expr:
        """What lies after an integer tensor's last texel could set the overflow flag falsely."""
        if not dtypes.is_integer(storage.tensor.dtype):
            return wanted
        return ir.apply("min", ir.apply("max", wanted, 0), ir.product(storage.texel_shape) - 1)

    def store(self, storage: Storage, values: Sequence[Expr]) -> None:
        for value in values:
            if _is_wide_sum(value):
                self._watch(f"float({self.value(value)})", value.dtype)
        if self._flag is None:
            super().store(storage, values)
            return
        for value in values:
            self.value(value)
        number = self.uniform(self._flag)
        self.line("if (!inexact) discard;")
        self.write([f"vec4(bytes_of(float({number})), 255.0) / 255.0"])

    def write(self, texels: Sequence[str], kind: str = "vec4") -> None:
        # The output is mediump, and Mesa rounds to a half float what reaches it straight from a branch or a loop.
        super().write([f"{texel} * opaque.y" for texel in texels], kind)

    def target_name(self, target: int) -> str:
        return f"gl_FragData[{target}]"

    def directives(self) -> list[str]:
        return [*super().directives(), *["#extension GL_EXT_draw_buffers : require"] * (len(self._outputs) > 1)]

    def declarations(self) -> list[str]:
        return [self.glsl.output_declaration, *["bool inexact = false;"] * (self._flag is not None)]

    def _watch(self, estimate: str, dtype: DType) -> None:
        self.may_be_inexact = True
        if self._flag is not None:
            least = 0 if dtype.kind == "u" and dtype.itemsize >= 4 else -EXACT_IN_FLOAT
            self.line(f"watch({estimate}, {least - 1}.0);")


def _is_proven_exact(node: Expr) -> bool:
    return ir.lower_bound(node.low) >= -EXACT_IN_FLOAT and ir.upper_bound(node.high) <= EXACT_IN_FLOAT


def _is_wide_sum(node: Expr) -> bool:
    """Whether it is an index that may be out of the exact range. Indices are watched only where they become data."""
    if node.op != "index" or _is_proven_exact(node):
        return False
    plain = len(node.args) == 1 and ir.same_size(node.value[0][0], 1) and ir.same_size(node.value[1], 0)
    return not plain or any(_is_wide_sum(arg) for arg in node.args[0].args)


def _may_overflow(node: Expr) -> bool:
    if node.dtype.kind not in "iu":
        return False
    if node.dtype.itemsize < 4:
        return node.op == "pow" or (node.op in ("mul", "shl") and node.dtype.itemsize == 2)
    if node.op != "cast":
        return not _is_proven_exact(node)
    source = node.args[0]
    return (
        source.dtype.kind == "f" or _is_wide_sum(source) or (node.dtype.kind == "u" and ir.lower_bound(source.low) < 0)
    )


def constant_refusal(tensor: Tensor) -> str | None:
    """Why this dialect cannot hold a tensor that is known while planning, or None."""
    if tensor.dtype.kind not in "iu" or tensor.dtype.itemsize < 4:
        return None
    if tensor.bounds and max(-ir.lower_bound(tensor.bounds[0]), ir.upper_bound(tensor.bounds[1])) <= EXACT_IN_FLOAT:
        return None
    values = tensor.source.read() if isinstance(tensor.source, ir.Constant) else ir.known_array(tensor)
    if max(-int(values.min(initial=0)), int(values.max(initial=0))) <= EXACT_IN_FLOAT:
        return None
    return f"GLSL ES 1.00 cannot hold integers beyond {EXACT_IN_FLOAT} exactly"


def refusal(node: Expr) -> str | None:
    """Why this dialect cannot compute one node exactly, or None."""
    if node.op == "bitcast":
        return "GLSL ES 1.00 cannot see the bits of a number"
    if node.op == "const" and node.dtype.kind in "iu" and abs(int(node.value)) > EXACT_IN_FLOAT:
        return f"GLSL ES 1.00 cannot hold the integer {node.value} exactly"
    if node.op == "not" and node.dtype.kind == "u" and node.dtype.itemsize >= 4:
        return f"GLSL ES 1.00 cannot hold the complement of a {node.dtype} exactly"
    return None


def new_shader(glsl: int, memory: Mapping[Tensor, Placed], flag: int | None = None) -> Shader:
    """An empty shader in a dialect, as `get_glsl` numbers them. Only GLSL ES 1.00 has a use for `flag`."""
    return Es100Shader(memory, flag) if glsl == 1 else Shader(glsl, memory)
