"""What the GEMM kernels share: the grid of tiles, the operands' elements, and the epilogue."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.ir import Expr, Tensor
from glinfer_wgpu_gl._compile.kernels.tilings import AnyTiling
from glinfer_wgpu_gl._compile.shader import Launch, Shader, lanes_of
from glinfer_wgpu_gl._compile.storage import vector_type

BYTES = dtypes.INT8, dtypes.UINT8


def signed(element: Expr) -> Expr:
    """An operand's element as a Gemm multiplies it. A byte becomes an int32, less 128 if it is unsigned."""
    if element.dtype not in BYTES:
        return element
    return ir.cast(element, dtypes.INT32) - 128 * (element.dtype == dtypes.UINT8)


class GemmWriter:
    def __init__(self, step: Step, tiling: AnyTiling, threads: int) -> None:
        self.step, self.source = step, step.primitive
        *self.batch_shape, self.rows, self.depth = self.source.a.shape
        self.columns = step.output.shape[-1]
        self.batches, self.quads = ir.product(self.batch_shape), ir.ceil_div(self.columns, 4)
        self.tile_rows, self.tile_quads = tiling.rows, tiling.columns // 4
        self.has_bytes = self.source.a.dtype in BYTES
        #: The type of the sums, as the epilogue takes them.
        self.dtype = dtypes.INT32 if self.has_bytes else dtypes.compute_type(self.source.a.dtype)
        self.vector = vector_type(self.dtype) or ""
        self.shader = Shader(step, threads)
        self.batch = ir.unflatten(ir.variable("batch", self.batches), self.batch_shape)
        loads = ir.loads(step.epilogue.body) if step.epilogue else []
        has_residual = any(ir.hint(load.value.size) >= ir.hint(step.output.size) for load in loads)
        #: Whether the epilogue is a function of its own, `complete`, so that all its loads can precede the stores.
        self.loads_first = has_residual and step.output.dtype.kind != "b" and step.output.dtype.itemsize <= 4

    def a_at(self, row: Expr, k: Expr) -> Expr:
        return self._within_depth(self.source.a, (row, k), k)

    def b_at(self, k: Expr, column: Expr) -> Expr:
        return self._within_depth(self.source.b, (k, column), k)

    def packed(self, elements: Sequence[Expr]) -> str:
        """Code for 16 bytes of an operand's elements: halves, or signed bytes."""
        code = self.shader.packed(elements)
        return f"({code} ^ uvec4(0x80808080u))" if elements[0].dtype == dtypes.UINT8 else code

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[None]:
        """The entry point. It declares `batch`, `first_row` and `first_quad`."""
        shader = self.shader
        self._define_finish()
        grid = self.batches, ir.ceil_div(self.rows, self.tile_rows), ir.ceil_div(self.quads, self.tile_quads)
        with shader.main(ir.product(grid)):
            batch, tile_row, tile_column = ir.unflatten(ir.variable("group", ir.product(grid)), grid)
            shader.line(f"int batch = {shader.value(batch)};")
            shader.line(f"int first_row = {shader.value(tile_row * self.tile_rows)};")
            shader.line(f"int first_quad = {shader.value(tile_column * self.tile_quads)};")
            yield

    @contextlib.contextmanager
    def in_turns(self, groups: Sequence[Sequence[str]]) -> Iterator[tuple[str, Sequence[str]]]:
        """A loop over groups of variables. Gives code for the turn, and the variables through which each group passes.

        A long epilogue runs and compiles faster in a loop than unrolled.
        """
        if len(groups) == 1:
            yield "0", groups[0]
            return
        with self.shader.block(f"for (int part = 0; part < {len(groups)} + int(opaque_zero()); part++)"):
            yield "part", groups[0]
            for earlier, later in itertools.pairwise(groups):
                self.shader.line("\n".join(f"{a} = {b};" for a, b in zip(earlier, later, strict=True)))

    def finish(self, sums: Sequence[tuple[str, str, str]], *, repeats_the_edge: bool = True) -> None:
        """Store vectors of sums, each given as a variable and the code for its row and its quad.

        Unless the kernel `repeats_the_edge`, its sums past the last quad mean nothing, and are left out.
        """
        if self.loads_first:
            self.shader.line("// A compiler may not move a load above a store, and each would then wait in turn.")
            kind = vector_type(self.step.output.dtype) or ""
            sums = [(self.shader.let(kind, f"complete(batch, {y}, {x}, {name})"), y, x) for name, y, x in sums]
        is_safe = repeats_the_edge or ir.known_factor(self.quads) % self.tile_quads == 0
        for name, row, quad in sums:
            inside = f"{quad} < {self.shader.size(self.quads)}"
            with self.shader.only_if(ir.as_expr(True) if is_safe else ir.placeholder(inside, dtypes.BOOL)):
                self.shader.line(f"finish(batch, {row}, {quad}, {name});")

    def done(self) -> Launch:
        return self.shader.launch(2 * self.step.output.size * self.depth)

    def clamped(self, code: str, extent: ir.Size, tile: int) -> str:
        return code if ir.known_factor(extent) % tile == 0 else f"min({code}, {self.shader.size(extent - 1)})"

    def _within_depth(self, operand: Tensor, index: tuple[Expr, Expr], k: Expr) -> Expr:
        return ir.apply("where", k < self.depth, self.step.read(operand, (*self.batch, *index)), 0)

    def _define_finish(self) -> None:
        """Print `finish`, which stores a vector of sums, and `complete`, for an epilogue that loads a residual."""
        shader, output = self.shader, self.step.output.dtype

        @contextlib.contextmanager
        def function(start: str, given: dtypes.DType) -> Iterator[list[tuple[Expr, ...]]]:
            with shader.block(f"{start}(int batch, int any_row, int any_quad, {vector_type(given)} sum)"):
                # Past the edge a thread has computed the last row or column again, so it can store without a branch.
                row = shader.index("row", self.clamped("any_row", self.rows, self.tile_rows), self.rows)
                quad = shader.index("quad", self.clamped("any_quad", self.quads, self.tile_quads), self.quads)
                outer = (row, *self.batch) if self.source.rows_first else (*self.batch, row)
                yield [(*outer, quad * 4 + lane) for lane in range(4)]
            shader.line("")

        if self.loads_first:
            with function(f"{vector_type(output)} complete", self.dtype) as indices:
                shader.line(f"return {shader.quad(list(map(self.step.result, indices, lanes_of('sum', self.dtype))))};")
        given = output if self.loads_first else self.dtype
        with function("void finish", given) as indices:
            (shader.put_quad if self.loads_first else shader.store_quad)(indices, lanes_of("sum", given))
