"""Prints expressions as statements, in the part of GLSL that every dialect can be made from."""

import contextlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np

from glinfer import dtypes, ir
from glinfer.codegen.library import LIBRARY, iterations_of
from glinfer.dtypes import DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Expr, Size, Sym

_KINDS = {"f": "float", "b": "bool", "i": "int", "u": "uint"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = ("lt", "le", "eq")
_LOGIC = {
    **dict.fromkeys(("and", "min", "mul"), "{} && {}"),
    **dict.fromkeys(("or", "max", "add"), "{} || {}"),
    "not": "!{}",
    "xor": "{} != {}",
    "eq": "{} == {}",
    "lt": "!{} && {}",
    "le": "!{} || {}",
}
_SIGNLESS = ("add", "sub", "mul", "neg", "not", "and", "or", "xor", "shl", "eq")
_FLOAT_BUILT_INS = ("floor", "ceil", "abs")
_CALL = re.compile(r"\b(\w+)\(")


def comment_text(text: str) -> str:
    """Users' text, made safe for a `//` comment in any dialect, script or page."""
    return re.sub(r"[^A-Za-z0-9 _.,:/()\[\]=+>-]", "_", text.replace("'", ""))[:200]


def loop_iterations(root: Expr) -> int:
    """The most iterations that the library's loops take to evaluate an expression once. Mesa rations them."""
    total = 0
    for node in ir.post_order([root], lambda node: node.args):
        kind = node.dtype if node.dtype.itemsize == 8 else _KINDS[node.dtype.kind]
        total += iterations_of(f"{node.op}_{kind}")
    return total


def _float_literal(value: np.float32) -> str:
    limits = np.finfo(np.float32)
    if np.isnan(value):
        return "nan_float()"
    if np.isinf(value):
        return "infinity_float()" if value > 0 else "-infinity_float()"
    if value == 0 and np.signbit(value):
        return "copysign_float(opaque_float(0.0), -1.0)"
    if 0 < abs(value) < limits.smallest_normal:
        return f"subnormal_float({float(value) / float(limits.smallest_subnormal)!r})"
    # The shortest digits of the greatest float lie above it, which WGSL refuses.
    return repr(float(value) if abs(value) == limits.max else float(str(value)))


def _invites_folding(node: Expr) -> bool:
    """Whether a compiler would apply algebra that floats do not obey: x * 0, x - x, (x + c) + y, or (x + y) - y."""
    if node.dtype.kind != "f" or node.op not in ("add", "sub", "mul"):
        return False
    if node.op == "mul":
        return any(arg.op == "const" and arg.value == 0 for arg in node.args)
    terms = [term for arg in node.args if arg.op in ("add", "sub") for term in arg.args]
    shifted = any(term.op == "const" for term in terms)
    return node.args[0] is node.args[1] or shifted or any(term is arg for term in terms for arg in node.args)


def _has_exact_inverse(node: Expr) -> bool:
    if node.op != "const" or node.dtype.kind != "f":
        return False
    fraction, exponent = math.frexp(node.value)
    return abs(fraction) == 0.5 and abs(exponent) < 126


class Printer(ABC):
    """Collects the lines of one shader. A kernel set says how to load and how to name a symbolic size.

    An operation with no operator is a call of `<op>_<type>`, such as `tanh_float`, from `library`.
    A dialect overrides the methods, and replaces the entries of `library`, in which it differs.
    """

    library: Mapping[str, str] = LIBRARY

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scopes: list[dict[Expr | str, str]] = [{}]
        self._count = 0

    @abstractmethod
    def load(self, node: Expr) -> str:
        """Code for the element `node.args` of the tensor `node.value`. The index may be out of range."""

    @abstractmethod
    def symbol(self, size: Sym) -> str:
        """Code for a symbolic size: a uniform."""

    def line(self, text: str) -> None:
        self.lines += ["    " * (len(self._scopes) - 1) + part for part in text.splitlines() or [""]]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Braces. What is computed inside them is forgotten after them."""
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def let(self, kind: str, text: str) -> str:
        """A name for some code's value. Equal code in scope shares it, so the code must read nothing that changes."""
        name = self._recall(text)
        if name is None:
            self._count += 1
            name = self._scopes[-1][text] = f"v{self._count}"
            self.line(f"{kind} {name} = {text};")
        return name

    def value(self, root: Expr) -> str:
        """Print what an expression needs, and give its name. Its variables must not change while in scope."""
        for node in ir.post_order([root], lambda n: () if n.op == "load" or self._recall(n) else n.args):
            if self._recall(node) is None:
                text = (
                    self.load(node)
                    if node.op == "load"
                    else self.code(node, [self._recall(a) or "" for a in node.args])
                )
                plain = node.op == "const" or text.isidentifier() or text.isdecimal()
                self._scopes[-1][node] = text if plain else self.let(self.type_name(node.dtype), text)
        return self._recall(root) or ""

    def functions(self, code: str) -> str:
        """The library's functions that some code calls, each after those that it calls itself."""

        def called(text: str) -> list[str]:
            return [name for name in dict.fromkeys(_CALL.findall(text)) if name in self.library]

        return "".join(
            f"{self.library[name]}\n\n" for name in ir.post_order(called(code), lambda n: called(self.library[n]))
        )

    def type_name(self, dtype: DType) -> str:
        """Narrow integers are held in 32 bits, and 64-bit ones in a pair of words, the low one first."""
        dtype = dtypes.compute_type(dtype)
        if dtype == dtypes.FLOAT64 or dtype.kind not in "biuf":
            raise UnsupportedError(f"a shader has no {dtype}")
        return "uvec2" if dtype.itemsize == 8 else _KINDS[dtype.kind]

    def size(self, size: Size) -> str:
        return self.symbol(size) if isinstance(size, Sym) else self.literal(size, dtypes.INT32)

    def literal(self, value: float, dtype: DType) -> str:
        if dtype.kind == "b":
            return "true" if value else "false"
        if dtype.kind == "f":
            text = _float_literal(np.float32(value))
        elif dtype.itemsize == 8:
            return f"uvec2({int(value) % 2**32}u, {int(value) >> 32 & 2**32 - 1}u)"
        else:
            text = "-2147483647 - 1" if value == -(2**31) else f"{int(value)}{'u' * (dtype.kind == 'u')}"
        return f"({text})" if text.startswith("-") else text

    def select(self, condition: str, yes: str, no: str) -> str:
        return f"{condition} ? {yes} : {no}"

    def code(self, node: Expr, args: list[str]) -> str:
        """Code for one node, given its operands' names."""
        if node.op == "const":
            return self.literal(node.value, node.dtype)
        if node.op == "variable":
            return str(node.value)
        if node.op == "index":
            factors, offset = node.value
            terms = [a if ir.same_size(f, 1) else f"{a} * {self.size(f)}" for a, f in zip(args, factors, strict=True)]
            return " + ".join(terms if terms and ir.same_size(offset, 0) else [*terms, self.size(offset)])
        if node.op in ("index_div", "index_mod"):
            return self.index_division(node, args[0])
        if node.op == "where":
            return self.select(*args)
        if node.op in ("cast", "bitcast"):
            return self.conversion(node.op, node.args[0].dtype, node.dtype, args[0])
        if _invites_folding(node):
            args = [f"opaque_float({args[0]})", args[1] if args[0] == args[1] else f"opaque_float({args[1]})"]
        if node.op == "div" and _has_exact_inverse(node.args[1]):
            return f"{args[0]} * {self.literal(1 / node.args[1].value, node.dtype)}"
        return self.operation(node.op, node.args[0].dtype, args)

    def divisor(self, size: Size) -> str:
        """Code for a size that an index is divided by."""
        return self.size(size)

    def index_division(self, node: Expr, dividend: str) -> str:
        divisor, is_quotient = node.value, node.op == "index_div"
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return f"{dividend} >> {divisor.bit_length() - 1}u" if is_quotient else f"{dividend} & {divisor - 1}"
        if ir.lower_bound(node.args[0].low) >= 0:
            return f"int(uint({dividend}) {'/' if is_quotient else '%'} uint({self.divisor(divisor)}))"
        return f"{'floordiv' if is_quotient else 'mod'}_int({dividend}, {self.divisor(divisor)})"

    def operation(self, op: str, dtype: DType, args: list[str]) -> str:
        kind = self.type_name(dtype)
        operands = ", ".join(args)
        if op == "abs" and dtype.kind in "bu":
            return args[0]
        if kind == "bool":
            if op not in _LOGIC:
                raise UnsupportedError(f"{op} is not defined for bool")
            return _LOGIC[op].format(*args)
        if kind == "uvec2":
            return f"{op}_{dtypes.INT64 if op in _SIGNLESS else dtype}({operands})"
        if op in _COMPARISONS:
            return f"{op}_float({operands})" if kind == "float" else f" {_INFIX[op]} ".join(args)
        if op in (_FLOAT_BUILT_INS if kind == "float" else ("min", "max")):
            return f"{op}({operands})"
        if op in _INFIX:
            text = f" {_INFIX[op]} ".join(args)
        elif op == "neg":
            text = f"0u - {args[0]}" if kind == "uint" else f"-{args[0]}"
        else:
            text = f"~{args[0]}" if op == "not" else f"{op}_{kind}({operands})"
        return self.wrapped(text, dtype)

    def wrapped(self, text: str, dtype: DType) -> str:
        """A 32-bit result, cut to a narrow integer type."""
        if dtype.kind not in "iu" or dtype.itemsize >= 4:
            return text
        spare = 32 - 8 * dtype.itemsize
        return f"(({text}) << {spare}u) >> {spare}u"

    def conversion(self, op: str, source: DType, target: DType, value: str) -> str:
        old, new = self.type_name(source), self.type_name(target)
        if op == "bitcast" and "float" in (old, new):
            return f"{old}BitsTo{new.capitalize()}({value})"
        if new == "uvec2":
            return value if old == new else f"{target if old == 'float' else 'wide'}_from_{old}({value})"
        if old == "uvec2":
            if new in ("float", "bool"):
                return f"float_from_{source}({value})" if new == "float" else f"bool_from_int64({value})"
            value = f"{value}.x"
        if new == "bool":
            return f"!eq_float({value}, 0.0)" if old == "float" else f"{value} != {self.literal(0, source)}"
        if source == dtypes.UINT32 and new == "float":
            return f"float_from_uint({value})"
        if old == "float" and new != "float":
            value = f"{'uint' if target == dtypes.UINT32 else 'int'}_from_float({value})"
        return self.wrapped(f"{new}({value})", target)

    def _recall(self, key: Expr | str) -> str | None:
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        return None
