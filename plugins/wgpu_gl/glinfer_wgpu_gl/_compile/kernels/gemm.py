"""The GEMM kernel. Tiles of both operands pass through shared memory, and each thread sums a block in registers.

Operands are read through their fused views, so it is also convolution (implicit GEMM), and dequantizes as it loads.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.ir import Expr
from glinfer_wgpu_gl._compile.kernels.tilings import Tiling
from glinfer_wgpu_gl._compile.kernels.workgroup import places_in_tile
from glinfer_wgpu_gl._compile.shader import LANES, Launch, Shader, lanes_of
from glinfer_wgpu_gl._compile.storage import scalar_type, vector_type
from glinfer_wgpu_gl._target import Limits, Target


class _Share(NamedTuple):
    """One vector that a thread loads from a buffer, and then stores in a shared tile."""

    name: str
    load: str  # with {turn} left open
    stores: list[str]


def build(step: Step, target: Target) -> Launch:
    return launch(step, step.primitive.tiling, target)


def launch(step: Step, tiling: Tiling, target: Target) -> Launch:
    return _Writer(step, tiling, target.limits).launch()


class _Writer:
    def __init__(self, step: Step, tiling: Tiling, limits: Limits) -> None:
        self.step, self.source, self.tiling = step, step.primitive, tiling
        *self.batch_shape, self.rows, self.depth = self.source.a.shape
        self.columns = step.output.shape[-1]
        self.batches, self.quads = ir.product(self.batch_shape), ir.ceil_div(self.columns, 4)
        self.turns = ir.maximum(ir.ceil_div(self.depth, tiling.depth), 1)  # the first tiles are fetched in any case
        self.dtype = dtypes.compute_type(self.source.a.dtype)
        self.vector = vector_type(self.dtype) or ""
        self.shader = Shader(step, self.tiling.threads)
        self.batch = ir.unflatten(ir.variable("batch", self.batches), self.batch_shape)
        self.down, self.across = tiling.rows // tiling.thread_rows, tiling.columns // tiling.thread_columns
        self.sums = [(i, j) for i in range(tiling.thread_rows) for j in range(tiling.thread_columns // 4)]
        self.b_pitch = tiling.columns // 4
        self.prefetches = tiling.registers(prefetching=True) <= limits.registers
        loads = ir.loads(step.epilogue.body) if step.epilogue else []
        has_residual = any(ir.hint(load.value.size) >= ir.hint(step.output.size) for load in loads)
        self.loads_first = has_residual and step.output.dtype == self.dtype and tiling.slices == 1

    def launch(self) -> Launch:
        shader, tiling = self.shader, self.tiling
        shader.shared("a_tile", scalar_type(self.dtype), tiling.a_scalars)
        shader.shared("b_tile", self.vector, tiling.b_vectors)
        self._define_loads()
        self._define_finish()
        grid = (self.batches, ir.ceil_div(self.rows, tiling.rows), ir.ceil_div(self.columns, tiling.columns))
        with shader.main(ir.product(grid)):
            batch, tile_row, tile_column = ir.unflatten(ir.variable("group", ir.product(grid)), grid)
            shader.line(f"int batch = {shader.value(batch)};")
            shader.line(f"int first_row = {shader.value(tile_row * tiling.rows)};")
            shader.line(f"int first_quad = {shader.value(tile_column * self.b_pitch)};")
            self._place_thread()
            for i, j in self.sums:
                shader.line(f"{self.vector} sum{i}_{j} = {self.vector}({shader.literal(0, self.dtype)});")
            self._loop()
            if tiling.slices == 1:
                self._finish()
            else:
                self._finish_slices()
        flops = 2 * self.step.output.size * self.depth
        return shader.launch(flops)

    def _row(self, i: int | str) -> str:
        """Code for a thread's `i`th row. Its rows come in runs of four, which it reads from the tile as one vector."""
        if isinstance(i, int):
            return f"first_row + down * 4 + {i % 4 + i // 4 * 4 * self.down}"
        return f"first_row + down * 4 + (({i}) & 3) + (({i}) >> 2u) * {4 * self.down}"

    def _place_thread(self) -> None:
        shader, tiling = self.shader, self.tiling
        # Thirty-two neighbouring threads cover 8 x 4 blocks, which makes for the fewest distinct reads of the tiles.
        width = min(8, self.across) if self.across % min(8, self.across) == 0 else self.across
        shape = (tiling.slices, self.across // width, self.down, width)
        which, column, down, near = ir.unflatten(ir.variable("thread", tiling.threads), shape)
        shader.line(f"int slice = {shader.value(which)};")
        shader.line(f"int down = {shader.value(down)};")
        shader.line(f"int across = {shader.value(column * width + near)};")

    def _define_loads(self) -> None:
        shader, step, tiling = self.shader, self.step, self.tiling
        start = ir.variable("turn", self.turns) * tiling.depth

        def within_depth(k: Expr, element: Expr) -> Expr:
            return ir.apply("where", k < self.depth, element, 0)

        with shader.block(f"{self.vector} load_a(int batch, int row, int turn, int quad)"):
            row, quad = ir.variable("row", self.rows), ir.variable("quad", tiling.depth // 4)
            ks = [start + quad * 4 + lane for lane in range(4)]
            shader.line(
                f"return {shader.quad([within_depth(k, step.read(self.source.a, (*self.batch, row, k))) for k in ks])};"
            )
        shader.line("")
        with shader.block(f"{self.vector} load_b(int batch, int quad, int turn, int level)"):
            k, quad = start + ir.variable("level", tiling.depth), ir.variable("quad", self.quads)
            elements = [step.read(self.source.b, (*self.batch, k, quad * 4 + lane)) for lane in range(4)]
            shader.line(f"return {shader.quad([within_depth(k, element) for element in elements])};")
        shader.line("")

    def _define_finish(self) -> None:
        """Print `finish`, which stores a vector of sums, and `complete`, for an epilogue that loads a residual."""
        shader, tiling, vector = self.shader, self.tiling, self.vector
        sums = lanes_of("sum", self.dtype)

        @contextlib.contextmanager
        def function(start: str) -> Iterator[list[tuple[Expr, ...]]]:
            with shader.block(f"{start}(int batch, int any_row, int any_quad, {vector} sum)"):
                # Past the edge a thread has computed the last row or column again, so it can store without a branch.
                row = shader.index("row", self._clamped("any_row", self.rows, tiling.rows), self.rows)
                quad = shader.index("quad", self._clamped("any_quad", self.quads, self.b_pitch), self.quads)
                outer = (row, *self.batch) if self.source.rows_first else (*self.batch, row)
                yield [(*outer, quad * 4 + lane) for lane in range(4)]
            shader.line("")

        if self.loads_first:
            with function(f"{vector} complete") as indices:
                shader.line(f"return {shader.quad(list(map(self.step.result, indices, sums)))};")
        with function("void finish") as indices:
            (shader.put_quad if self.loads_first else shader.store_quad)(indices, sums)

    def _finish(self) -> None:
        calls = [
            (f"sum{i}_{j}", f"batch, {self._row(i)}, first_quad + across + {j * self.across}") for i, j in self.sums
        ]
        if self.loads_first:
            self.shader.line("// A compiler may not move a load above a store, and each would then wait in turn.")
            self.shader.line("\n".join(f"{name} = complete({place}, {name});" for name, place in calls))
        self.shader.line("\n".join(f"finish({place}, {name});" for name, place in calls))

    def _clamped(self, code: str, extent: ir.Size, tile: int) -> str:
        return code if ir.known_factor(extent) % tile == 0 else f"min({code}, {self.shader.size(extent - 1)})"

    def _shares(self) -> list[_Share]:
        shader, tiling = self.shader, self.tiling
        shares = []
        for n, (y, x) in enumerate(places_in_tile(tiling.rows, tiling.depth // 4, tiling.threads)):
            row = shader.let("int", self._clamped(f"first_row + {shader.value(y)}", self.rows, tiling.rows))
            # A is stored transposed, so that a thread reads all its rows at one depth together.
            at = shader.value(x * tiling.a_pitch + y)
            stores = [f"a_tile[{at} + {k * tiling.rows}] = next_a{n}.{lane};" for k, lane in enumerate(LANES)]
            shares.append(_Share(f"next_a{n}", f"load_a(batch, {row}, {{turn}}, {shader.value(x)})", stores))
        for n, (y, x) in enumerate(places_in_tile(tiling.depth, self.b_pitch, tiling.threads)):
            quad = shader.let("int", self._clamped(f"first_quad + {shader.value(x)}", self.quads, self.b_pitch))
            stores = [f"b_tile[{shader.value(y * self.b_pitch + x)}] = next_b{n};"]
            shares.append(_Share(f"next_b{n}", f"load_b(batch, {quad}, {{turn}}, {shader.value(y)})", stores))
        return shares

    def _loop(self) -> None:
        shader, shares = self.shader, self._shares()

        def fetch(turn: str, declare: bool = True) -> None:
            for share in shares:
                shader.line(f"{f'{self.vector} ' * declare}{share.name} = {share.load.format(turn=turn)};")

        if self.prefetches:
            fetch("0")
        with shader.block(f"for (int turn = 0; turn < {shader.size(self.turns)}; turn++)"):
            if not self.prefetches:
                fetch("turn")
            shader.line("\n".join(store for share in shares for store in share.stores))
            shader.line("barrier();")
            if self.prefetches:
                shader.line("// The next tiles are on their way while these are multiplied.")
                with shader.block(f"if (turn + 1 < {shader.size(self.turns)})"):
                    fetch("turn + 1", declare=False)
            self._multiply()
            shader.line("barrier();")

    def _multiply(self) -> None:
        shader, tiling = self.shader, self.tiling
        levels = tiling.depth // tiling.slices
        shader.line(f"int a_at = 4 * (slice * {levels // 4 * tiling.a_pitch // 4} + down);")
        shader.line(f"int b_at = slice * {levels * self.b_pitch} + across;")
        for k in range(levels):
            with shader.block(""):
                for i in range(tiling.thread_rows):
                    place = k // 4 * tiling.a_pitch + k % 4 * tiling.rows + i // 4 * 4 * self.down + i % 4
                    shader.line(f"{scalar_type(self.dtype)} a{i} = a_tile[a_at + {place}];")
                for j in range(tiling.thread_columns // 4):
                    shader.line(f"{self.vector} b{j} = b_tile[b_at + {k * self.b_pitch + j * self.across}];")
                for i, j in self.sums:
                    shader.line(f"sum{i}_{j} += a{i} * b{j};")

    def _finish_slices(self) -> None:
        """Print the end of sliced-K: the slices' sums are added through B's shared tile, four vectors at a time."""
        shader, tiling = self.shader, self.tiling
        per_row = tiling.thread_columns // 4
        for first in range(0, len(self.sums), 4):
            batch = self.sums[first : first + 4]
            if first:
                shader.line("barrier();")
            for n, (i, j) in enumerate(batch):
                shader.line(f"b_tile[{n * tiling.threads} + thread] = sum{i}_{j};")
            shader.line("barrier();")
            with shader.block(f"for (int n = slice; n < {len(batch)}; n += {tiling.slices})"):
                shader.line(f"int at = n * {tiling.threads} + thread - slice * {tiling.team};")
                total = " + ".join(f"b_tile[at + {n * tiling.team}]" for n in range(tiling.slices))
                row, quad = (
                    self._row(f"(n + {first}) / {per_row}"),
                    f"first_quad + across + (n + {first}) % {per_row} * {self.across}",
                )
                shader.line(f"finish(batch, {row}, {quad}, {total});")
