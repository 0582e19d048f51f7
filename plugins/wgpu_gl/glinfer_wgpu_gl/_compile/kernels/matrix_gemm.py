"""The GEMM kernel on matrix units (cooperative matrices): halves summed in float32, or bytes in int32.

Operands reach shared memory through their fused views, 16 bytes at a time. Each subgroup sums a block of fragments,
whose shape is the Target's, and hands them through shared memory to the epilogue.
"""

from glinfer import ir
from glinfer.backend import Step
from glinfer.ir import Size
from glinfer_wgpu_gl._compile.kernels.fragments import Fragments, Tile
from glinfer_wgpu_gl._compile.kernels.gemm_writer import GemmWriter
from glinfer_wgpu_gl._compile.kernels.tilings import MatrixTiling
from glinfer_wgpu_gl._compile.kernels.workgroup import is_contiguous, places_in_tile
from glinfer_wgpu_gl._compile.shader import Launch
from glinfer_wgpu_gl._target import Target


def launch(step: Step, tiling: MatrixTiling, target: Target) -> Launch:
    return _Writer(step, tiling, target).launch()


class _Writer(GemmWriter):
    def __init__(self, step: Step, tiling: MatrixTiling, target: Target) -> None:
        self.lanes, self.tiling = target.features.subgroup_size, tiling
        super().__init__(step, tiling, tiling.subgroups * self.lanes)
        self.fragments = Fragments(self.shader, target.features, "int8" if self.has_bytes else "float16")
        self.per_block = each = 16 if self.has_bytes else 8
        self.turn_depth = tiling.depth * each // 8
        self.turns = ir.maximum(ir.ceil_div(self.depth, self.turn_depth), 1)
        k, column = ir.variable("k", self.depth), ir.variable("column", self.columns)
        element = step.read(self.source.b, (*self.batch, k, column))
        self.converts = element.op != "load"
        #: Whether a line of B's tile is a column, and not a level of the depth.
        self.b_by_columns = self.has_bytes or (bool(k.args) and is_contiguous(element, k))
        #: AMD's compiler would hoist the address of each element of such fragments out of the loop, and spill them.
        self.hides_places = target.limits.has_a_register_budget and not self.b_by_columns
        unit = self.fragments.shape
        #: A fragment starts at a block. If it is only 8 bytes deep, each block that is fetched is spread over two.
        self.spread = max(each // unit.depth, 1)
        self.a = Tile(0, tiling.rows, self.turn_depth // each * self.spread)
        lines, length = (tiling.columns, self.turn_depth) if self.b_by_columns else (self.turn_depth, tiling.columns)
        self.b = Tile(self.a.end, lines, length // each * self.spread)
        self.down, self.across = (
            range(tiling.subgroup_rows // unit.rows),
            range(tiling.subgroup_columns // unit.columns),
        )

    def launch(self) -> Launch:
        shader, tiling = self.shader, self.tiling
        shader.shared("tiles", "uvec4", self.b.end)
        self._define_loads()
        with self.each_tile():
            across = tiling.columns // tiling.subgroup_columns
            shader.line(f"int own_row = int(gl_SubgroupID / {across}u) * {tiling.subgroup_rows};")
            shader.line(f"int own_column = int(gl_SubgroupID % {across}u) * {tiling.subgroup_columns};")
            for i in self.down:
                for j in self.across:
                    self.fragments.zero(f"sum{i}_{j}")
            self._loop()
            self._finish()
        return self.done()

    def _define_loads(self) -> None:
        shader, each = self.shader, self.per_block
        start = ir.variable("turn", self.turns) * self.turn_depth
        ks = [start + ir.variable("block", self.turn_depth // each) * each + n for n in range(each)]
        with shader.block("uvec4 load_a(int batch, int row, int turn, int block)"):
            shader.line(f"return {self.packed([self.a_at(ir.variable('row', self.rows), k) for k in ks])};")
        shader.line("")
        if self.b_by_columns:
            header = "int column, int turn, int block"
            elements = [self.b_at(k, ir.variable("column", self.columns)) for k in ks]
        else:
            header, k = "int block, int turn, int level", start + ir.variable("level", self.turn_depth)
            first = ir.variable("block", ir.ceil_div(self.columns, each)) * each
            elements = [self.b_at(k, first + n) for n in range(each)]
        with shader.block(f"uvec4 load_b(int batch, {header})"):
            shader.line(f"return {self.packed(elements)};")
        shader.line("")

    def _shares(self) -> list[tuple[str, str, str]]:
        """For each block that a thread copies: its variable, its load with {turn} left open, and its place."""
        shader, shares = self.shader, []

        def along(first: str, offset: ir.Expr, extent: Size, tile: int) -> str:
            return shader.let("int", self.clamped(f"{first} + {shader.value(offset)}", extent, tile))

        for name, tile in (("a", self.a), ("b", self.b)):
            for n, (line, block) in enumerate(
                places_in_tile(tile.lines, tile.blocks // self.spread, self.tiling.subgroups * self.lanes)
            ):
                if name == "a":
                    outer, inner = along("first_row", line, self.rows, tile.lines), block
                elif self.b_by_columns:
                    outer, inner = along("4 * first_quad", line, self.columns, tile.lines), block
                else:
                    outer, inner = along("first_quad / 2", block, ir.ceil_div(self.columns, 8), tile.blocks), line
                load = f"load_{name}(batch, {outer}, {{turn}}, {shader.value(inner)})"
                shares.append(
                    (f"next_{name}{n}", load, shader.value(line * tile.pitch + block * self.spread + tile.start))
                )
        return shares

    def _loop(self) -> None:
        shader, shares, turns = self.shader, self._shares(), self.shader.size(self.turns)
        shader.line("\n".join(f"uvec4 {name} = {load.format(turn='0')};" for name, load, _ in shares))
        with shader.block(f"for (int turn = 0; turn < {turns}; turn++)"):
            shader.line("\n".join(f"tiles[{place}] = {name};" for name, _, place in shares))
            if self.spread > 1:
                shader.line("\n".join(f"tiles[{place} + 1] = {name}.zwzw;" for name, _, place in shares))
            shader.line("barrier();")
            shader.line("// The next tiles are on their way while these are multiplied.")
            if self.converts:  # with no branch around them, the conversions can wait until the products are under way
                shader.line(f"int following = min(turn + 1, {shader.size(self.turns - 1)});")
                shader.line("\n".join(f"{name} = {load.format(turn='following')};" for name, load, _ in shares))
            else:
                with shader.block(f"if (turn + 1 < {turns})"):
                    shader.line("\n".join(f"{name} = {load.format(turn='turn + 1')};" for name, load, _ in shares))
            self._multiply()
            shader.line("barrier();")

    def _multiply(self) -> None:
        fragments, unit, a, b, each = (
            self.fragments,
            self.fragments.shape,
            self.a,
            self.b,
            self.per_block // self.spread,
        )
        for k in range(0, self.turn_depth, unit.depth):
            with self.shader.block(""):
                for j in self.across:
                    if self.b_by_columns:
                        place = f"own_column * {b.pitch} + {b.start + j * unit.columns * b.pitch + k // each}"
                    else:
                        place = f"own_column / {each} + {b.start + k * b.pitch + j * unit.columns // each}"
                    place += " + (turn & int(opaque_zero()))" * self.hides_places
                    fragments.load(f"b{j}", "B", place, b.pitch, by_columns=self.b_by_columns)
                for i in self.down:
                    fragments.load(
                        f"a{i}", "A", f"own_row * {a.pitch} + {i * unit.rows * a.pitch + k // each}", a.pitch
                    )
                    for j in self.across:
                        fragments.multiply(f"sum{i}_{j}", f"a{i}", f"b{j}")

    def _finish(self) -> None:
        """Pass the sums to the epilogue a strip at a time, since only memory tells which lane has which of them."""
        shader, unit, quads = self.shader, self.fragments.shape, self.tiling.subgroup_columns // 4
        strip = Tile(0, unit.rows, quads)
        shader.shared("tiles", "uvec4", self.tiling.subgroups * strip.end)
        shader.line(f"int strip = int(gl_SubgroupID) * {strip.end};\nint lane = int(gl_SubgroupInvocationID);")
        places = [(shader.value(y), shader.value(x)) for y, x in places_in_tile(unit.rows, quads, self.lanes, "lane")]
        convert = "ivec4" if self.has_bytes else "uintBitsToFloat"
        with self.in_turns([[f"sum{i}_{j}" for j in self.across] for i in self.down]) as (turn, fragments):
            for j, name in enumerate(fragments):
                self.fragments.store(name, f"strip + {j * unit.columns // 4}", strip.pitch)
            shader.line("subgroupBarrier();")
            for n, (y, x) in enumerate(places):
                shader.line(f"{self.vector} quad{n} = {convert}(tiles[strip + {y} * {strip.pitch} + {x}]);")
            shader.line("subgroupBarrier();")
            first_row, first_quad = f"first_row + own_row + {turn} * {unit.rows}", "first_quad + own_column / 4"
            sums = [(f"quad{n}", f"{first_row} + {y}", f"{first_quad} + {x}") for n, (y, x) in enumerate(places)]
            self.finish(sums, repeats_the_edge=False)
