"""The tiled product. Tiles of both operands pass through shared memory, and each thread sums a block in registers.

Operands are read through their fused views, so this one kernel is also the convolution, and reads quantized weights.
"""

from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.ir import Expr, Primitive, Tensor
from glinfer_wgpu_gl._device import ComputeDevice
from glinfer_wgpu_gl._kernels.tilings import Problem, Tiling
from glinfer_wgpu_gl._shader import LANES, Launch, Shader, lanes_of
from glinfer_wgpu_gl._storage import vector_type


@dataclass(frozen=True, eq=False)
class Tiled(Primitive):
    """A MatMul whose tiling is chosen."""

    a: Tensor
    b: Tensor
    tiling: Tiling
    problem: Problem

    def flops_each(self) -> ir.Size:
        return 2 * self.a.shape[-1]


def build(step: Step, device: ComputeDevice) -> Launch:
    return _Writer(step).launch()


class _Writer:
    def __init__(self, step: Step) -> None:
        self.step, self.source = step, step.primitive
        self.tiling: Tiling = self.source.tiling
        *self.batch_shape, self.rows, self.columns = step.output.shape
        self.depth = self.source.a.shape[-1]
        self.batches, self.quads = ir.product(self.batch_shape), ir.ceil_div(self.columns, 4)
        self.turns = ir.ceil_div(self.depth, self.tiling.depth)
        self.dtype = dtypes.compute_type(self.source.a.dtype)
        self.vector = vector_type(self.dtype) or ""
        self.shader = Shader(step, self.tiling.threads)
        self.batch = ir.unflatten(ir.variable("batch", self.batches), self.batch_shape)
        tiling = self.tiling
        self.down, self.across = tiling.rows // tiling.thread_rows, tiling.columns // tiling.thread_columns
        self.sums = [(i, j) for i in range(tiling.thread_rows) for j in range(tiling.thread_columns // 4)]
        # One spare vector in each row of A keeps neighbouring rows in different banks.
        self.a_pitch, self.b_pitch = tiling.depth // 4 + 1, tiling.columns // 4
        self.b_start = tiling.rows * self.a_pitch

    def launch(self) -> Launch:
        shader, tiling = self.shader, self.tiling
        shader.shared("tiles", self.vector, tiling.shared_vectors)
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
                for i, j in self.sums:
                    shader.line(f"finish(batch, {self._row(i)}, first_quad + across + {j * self.across}, sum{i}_{j});")
            else:
                self._finish_slices()
        flops = 2 * self.step.output.size * self.depth
        return shader.launch(flops, (self.source.problem, tiling))

    def _row(self, i: object) -> str:
        if self.tiling.kmajor:
            return f"first_row + down * 4 + (({i}) & 3) + (({i}) >> 2u) * {4 * self.down}"
        return f"first_row + down + ({i}) * {self.down}"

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
        shader = self.shader
        with (
            shader.block(f"void finish(int batch, int row, int quad, {self.vector} sum)"),
            shader.block(f"if (row < {shader.size(self.rows)} && quad < {shader.size(self.quads)})"),
        ):
            row, quad = ir.variable("row", self.rows), ir.variable("quad", self.quads)
            shader.store_quad([(*self.batch, row, quad * 4 + lane) for lane in range(4)], lanes_of("sum", self.dtype))
        shader.line("")

    def _shares(self) -> list[tuple[str, str, str]]:
        """The vectors that a thread carries into the tiles: a variable, its load for `{turn}`, and its place."""
        shader, tiling = self.shader, self.tiling
        thread = ir.variable("thread", tiling.threads)
        shares = []
        for operand, height, width in (("a", tiling.rows, tiling.depth // 4), ("b", tiling.depth, self.b_pitch)):
            for n in range(-(-height * width // tiling.threads)):
                # Where a tile has fewer vectors than there are threads, some carry the same one.
                y, x = ir.unflatten((thread + n * tiling.threads) % (height * width), (height, width))
                if operand == "a":
                    row = shader.let("int", f"min(first_row + {shader.value(y)}, {shader.size(self.rows - 1)})")
                    load, place = f"load_a(batch, {row}, {{turn}}, {shader.value(x)})", y * self.a_pitch + x
                    if tiling.kmajor:
                        shares.append(
                            (
                                f"next_{operand}{n}",
                                load,
                                (shader.value(x * 4 * (tiling.rows // 4) + x + y // 4), shader.value(y % 4)),
                            )
                        )
                        continue
                else:
                    quad = shader.let("int", f"min(first_quad + {shader.value(x)}, {shader.size(self.quads - 1)})")
                    load, place = f"load_b(batch, {quad}, {{turn}}, {shader.value(y)})", y * width + x + self.b_start
                shares.append((f"next_{operand}{n}", load, shader.value(place)))
        return shares

    def _loop(self) -> None:
        shader, tiling, shares = self.shader, self.tiling, self._shares()
        for name, load, _ in shares:
            shader.line(f"{self.vector} {name} = {load.format(turn=0)};")
        with shader.block(f"for (int turn = 0; turn < {shader.size(self.turns)}; turn++)"):
            shader.line(f"int stage = (turn & {tiling.stages - 1}) * {tiling.stage_vectors};")
            for name, _, place in shares:
                if isinstance(place, tuple):
                    for n, lane in enumerate(LANES):
                        shader.line(f"tiles[stage + {place[0]} + {n * tiling.rows // 4}][{place[1]}] = {name}.{lane};")
                    continue
                shader.line(f"tiles[stage + {place}] = {name};")
            shader.line("barrier();")
            shader.line("// The next tiles are on their way while these are multiplied.")
            with shader.block(f"if (turn + 1 < {shader.size(self.turns)})"):
                for name, load, _ in shares:
                    shader.line(f"{name} = {load.format(turn='turn + 1')};")
            self._multiply()
            if tiling.stages == 1:
                shader.line("barrier();")

    def _multiply(self) -> None:
        shader, tiling = self.shader, self.tiling
        quads = tiling.depth // 4 // tiling.slices
        shader.line(f"int b_at = stage + {self.b_start} + slice * {4 * quads * self.b_pitch} + across;")
        if tiling.kmajor:
            shader.line(f"int a_at = stage + down + slice * {quads * (tiling.rows + 1)};")
            for k in range(4 * quads):
                with shader.block(""):
                    for i in range(tiling.thread_rows // 4):
                        shader.line(
                            f"{self.vector} a{i} = tiles[a_at + {i * self.down + k * tiling.rows // 4 + k // 4}];"
                        )
                    for j in range(tiling.thread_columns // 4):
                        shader.line(f"{self.vector} b{j} = tiles[b_at + {k * self.b_pitch + j * self.across}];")
                    for i, j in self.sums:
                        shader.line(f"sum{i}_{j} += a{i // 4}.{LANES[i % 4]} * b{j};")
            return
        shader.line(f"int a_at = stage + down * {self.a_pitch} + slice * {quads};")
        for quad in range(quads):
            with shader.block(""):
                for i in range(tiling.thread_rows):
                    shader.line(f"{self.vector} a{i} = tiles[a_at + {i * self.down * self.a_pitch + quad}];")
                for level, lane in enumerate(LANES):
                    for j in range(tiling.thread_columns // 4):
                        place = (4 * quad + level) * self.b_pitch + j * self.across
                        shader.line(f"{self.vector} b{lane}{j} = tiles[b_at + {place}];")
                    for i, j in self.sums:
                        shader.line(f"sum{i}_{j} += a{i}.{lane} * b{lane}{j};")

    def _finish_slices(self) -> None:
        """Add up the slices' sums through the tiles' memory, four vectors at a time."""
        shader, tiling = self.shader, self.tiling
        per_row = tiling.thread_columns // 4
        for first in range(0, len(self.sums), 4):
            batch = self.sums[first : first + 4]
            shader.line("barrier();")
            for n, (i, j) in enumerate(batch):
                shader.line(f"tiles[{n * tiling.threads} + thread] = sum{i}_{j};")
            shader.line("barrier();")
            with shader.block(f"for (int n = slice; n < {len(batch)}; n += {tiling.slices})"):
                shader.line(f"int at = n * {tiling.threads} + thread - slice * {tiling.team};")
                total = " + ".join(f"tiles[at + {n * tiling.team}]" for n in range(tiling.slices))
                row, quad = (
                    self._row(f"(n + {first}) / {per_row}"),
                    f"first_quad + across + (n + {first}) % {per_row} * {self.across}",
                )
                shader.line(f"finish(batch, {row}, {quad}, {total});")
