"""Builds a compute shader in the kernels' language, a subset of GLSL from which every dialect is printed.

The subset: one statement a line, braces always, one variable a declaration, no implicit conversion, uint shift counts,
and parentheses around mixed logical or bitwise operators. Both sides of a `?:` may be evaluated.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.codegen import Printer
from glinfer.ir import Expr, Size, Sym, Tensor
from glinfer_wgpu_gl._compile.storage import as_bytes, as_halves, scalar_type, vector_type

LANES = "xyzw"
_STEPWISE = frozenset({"floor", "ceil", "trunc", "round", "rem", "mod", "cast", "bitcast", "eq", "sin", "cos", "tan"})


@dataclass
class Access:
    """How a shader reaches one tensor in memory."""

    name: str
    #: The endings of the functions that it calls: "at" for one element, "quad" for four, "block" for 16 bytes as they
    #: lie, "halves" for eight floats as halves, and "bytes" for sixteen integers as bytes.
    uses: set[str] = field(default_factory=set)

    def call(self, use: str, position: str) -> str:
        self.uses.add(use)
        return f"{self.name}_{use}({position})"


@dataclass(frozen=True)
class Launch:
    """What a kernel's `build` returns. `Shader.launch` makes one."""

    code: str
    threads: int
    groups: Size
    flops: Size
    reads: dict[Tensor, Access]
    writes: Access
    shared: dict[str, tuple[str, int]]
    symbols: tuple[Sym, ...]
    #: Whether a small error in its float arithmetic stays small: it neither rounds to whole numbers nor tests equality.
    is_smooth: bool = False


class Shader(Printer):
    """A shader for one step. In `main`, `thread` counts within the workgroup and `group` counts workgroups."""

    def __init__(self, step: Step, threads: int) -> None:
        super().__init__()
        self._step, self._threads = step, threads
        self._reads: dict[Tensor, Access] = {}
        self._writes = Access("result")
        self._shared: dict[str, tuple[str, int]] = {}
        self._symbols: dict[Hashable, tuple[int, Sym]] = {}
        self._groups: Size = 1
        self._is_smooth = True

    @contextlib.contextmanager
    def main(self, groups: Size) -> Iterator[None]:
        """The entry point, run by `groups` workgroups."""
        self._groups = groups
        with self.block("void run(int thread, int any_group)"):
            # A grid may have spare workgroups. They repeat the last one's work, and so still meet its barriers.
            self.line(f"int group = min(any_group, {self.size(groups - 1)});")
            yield

    def launch(self, flops: Size = 0) -> Launch:
        code = "\n".join(self.lines) + "\n"
        symbols = tuple(symbol for _, symbol in self._symbols.values())
        parts = self._reads, self._writes, self._shared, symbols, self._is_smooth
        return Launch(self.functions(code) + code, self._threads, self._groups, flops, *parts)

    def shared(self, name: str, kind: str, count: int) -> None:
        """Declare an array in workgroup memory."""
        self._shared[name] = kind, max(count, self._shared.get(name, (kind, 0))[1])

    def index(self, name: str, code: str, extent: Size) -> Expr:
        """Declare an int that is promised to lie in `0..extent - 1`, and give it as an index."""
        self.line(f"int {name} = {code};")
        return ir.variable(name, extent)

    def quad(self, elements: Sequence[Expr]) -> str:
        """Code for a vector of four elements."""
        return f"{vector_type(elements[0].dtype)}({', '.join(map(self._storable, elements))})"

    def packed(self, elements: Sequence[Expr]) -> str:
        """Code for a uvec4 of eight floats as halves, or of sixteen integers as bytes."""
        first, are_floats = elements[0], len(elements) == 8
        if all(x.op == "where" and x.args[0] is first.args[0] for x in elements):
            yes, no = (self.packed([x.args[n] for x in elements]) for n in (1, 2))
            return self.let("uvec4", f"{self.value(first.args[0])} ? {yes} : {no}")
        if (position := self._run_of(elements)) is not None:
            return self.let("uvec4", self._access(first.value).call("halves" if are_floats else "bytes", position))
        quads = [
            self.let(vector_type(first.dtype) or "", self.quad(elements[n : n + 4])) for n in range(0, len(elements), 4)
        ]
        return self.let("uvec4", as_halves(*quads) if are_floats else as_bytes(quads))

    def raw(self, loads: Sequence[Expr]) -> str:
        """Code for the uvec4 in which a run of a constant's narrow integers lie. See `is_a_run`."""
        position = self._run_of(loads)
        assert position is not None
        return self._access(loads[0].value).call("block", position)

    def _run_of(self, elements: Sequence[Expr]) -> str | None:
        """Code for the position of an aligned run of a tensor's elements, counted in such runs."""
        if not is_a_run(elements):
            return None
        tensor, count = elements[0].value, len(elements)
        position = ir.divide(ir.flatten(elements[0].args, tensor.shape), count)[0]
        return self._confined(position, ir.ceil_div(tensor.size, count), tensor)

    def _access(self, tensor: Tensor) -> Access:
        return self._reads.setdefault(tensor, Access(f"source{len(self._reads)}"))

    def store(self, index: Sequence[Expr], value: Expr) -> None:
        """Apply the epilogue to the primitive's value at an index, and store it."""
        self._put(index, self._step.result(index, value))

    def store_quad(self, indices: Sequence[Sequence[Expr]], values: Sequence[Expr]) -> None:
        """Store four neighbours, as one vector where they fill one. Those past the last axis's end are left out."""
        self.put_quad(indices, [self._step.result(i, value) for i, value in zip(indices, values, strict=True)])

    def _put(self, index: Sequence[Expr], result: Expr) -> None:
        self._writes.uses.add("at")
        offset = self.value(ir.flatten(index, self._step.output.shape))
        self.line(f"result_put({offset}, {self._storable(result)});")

    def put_quad(self, indices: Sequence[Sequence[Expr]], results: Sequence[Expr]) -> None:
        """Like `store_quad`, for results to which the epilogue has been applied."""
        output = self._step.output
        quad, lane = ir.divide(ir.flatten(indices[0], output.shape), 4)
        whole = all(ir.within(index[-1], output.shape[-1]) for index in indices)
        if whole and lane is ir.as_index(0) and vector_type(output.dtype):
            self._writes.uses.add("quad")
            self.line(f"result_put_quad({self.value(quad)}, {self.quad(results)});")
            return
        for index, result in zip(indices, results, strict=True):
            with self.only_if(index[-1] < output.shape[-1]):
                self._put(index, result)

    @contextlib.contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        """A branch, unless the condition is proven."""
        if condition.op == "const" and condition.value:
            yield
        else:
            with self.block(f"if ({self.value(condition)})"):
                yield

    def code(self, node: Expr, args: list[str]) -> str:
        if not node.args or node.args[0].dtype.kind != "f":
            return super().code(node, args)
        operand = node.args[0]
        self._is_smooth &= node.op not in _STEPWISE
        if node.op == "cast" and node.dtype.kind in "iu" and (clipped := _clipped_to_a_byte(operand, node.dtype)):
            x, low, high = map(self.value, clipped)
            return f"{self.type_name(node.dtype)}(isnan_float({x}) ? 0.0 : clamp({x}, {low}, {high}))"
        return super().code(node, args)

    def symbol(self, size: Sym) -> str:
        return uniform(self._symbols.setdefault(size.key, (len(self._symbols), size))[0])

    def load(self, node: Expr) -> str:
        tensor = node.value
        access = self._access(tensor)
        offset = ir.flatten(node.args, tensor.shape)
        quad, remainder = ir.divide(offset, 4)
        lane = ir.fixed_value(remainder)
        vector = vector_type(node.dtype)
        if vector and isinstance(lane, int):
            code = access.call("quad", self._confined(quad, ir.ceil_div(tensor.size, 4), tensor))
            text = f"{self.let(vector, code)}.{LANES[lane]}"
        else:
            text = access.call("at", self._confined(offset, tensor.size, tensor))
        return f"{text} != 0u" if node.dtype == dtypes.BOOL else text

    def _confined(self, offset: Expr, count: Size, tensor: Tensor) -> str:
        name = self.value(offset)
        if offset.symbolic or isinstance(count, Sym):
            # The range of an index is proven only while no size in it is 0.
            divisors = (node.value for node in ir.walk(offset) if node.op in ("index_div", "index_mod"))
            if any(map(self._may_be_zero, (*tensor.shape, *divisors))):
                return self.let("int", f"clamp({name}, 0, {self.size(ir.maximum(count - 1, 0))})")
        # NVIDIA's GL splits the constant off an address, and has read 0 where the rest was negative. A clamp stops it.
        is_safe = ir.within(offset, count) and ir.lower_bound(offset.low - offset.value[1]) >= 0
        return name if is_safe else self.let("int", f"clamp({name}, 0, {self.size(count - 1)})")

    def _may_be_zero(self, size: Size) -> bool:
        """Whether a size can be 0 while the shader runs, which it does not for an empty result."""
        if ir.lower_bound(size) > 0:
            return False
        whole = self._step.output
        parts = (part for n in (whole.size, *whole.shape) for part in (n, ir.ceil_div(n, 4)))
        return all(ir.exact_quotient(part * ir.known_factor(size), size) is None for part in parts)

    def divisor(self, size: Size) -> str:
        return self.size(ir.maximum(size, 1) if self._may_be_zero(size) else size)

    def _storable(self, value: Expr) -> str:
        name = self.value(value)
        return f"{scalar_type(value.dtype)}({name})" if value.dtype == dtypes.BOOL else name


def uniform(number: int) -> str:
    """Code for one of a shader's own uniforms, which follow the two that all have."""
    return f"uniforms.sizes[{(number + 2) // 4}].{LANES[(number + 2) % 4]}"


def _clipped_to_a_byte(value: Expr, dtype: dtypes.DType) -> tuple[Expr, Expr, Expr] | None:
    """The operand and the two bounds of a clip that keeps a float within an integer type of one byte."""
    if dtype.itemsize > 1 or value.op != "min" or value.args[0].op != "max":
        return None
    (x, low), high = value.args[0].args, value.args[1]
    least, greatest = dtypes.integer_range(dtype)
    return (x, low, high) if low.op == high.op == "const" and least <= low.value <= high.value <= greatest else None


def is_a_run(elements: Sequence[Expr]) -> bool:
    """Whether expressions load consecutive elements of one tensor, from a multiple of their number on."""
    first = elements[0]
    if any(x.op != "load" or x.value is not first.value for x in elements):
        return False
    start = ir.divide(ir.flatten(first.args, first.value.shape), len(elements))[0] * len(elements)
    return all(ir.flatten(x.args, x.value.shape) is start + n for n, x in enumerate(elements))


def lanes_of(vector: str, dtype: dtypes.DType) -> list[Expr]:
    """The four elements of a vector in a variable."""
    return [ir.placeholder(f"{vector}.{lane}", dtype) for lane in LANES]
