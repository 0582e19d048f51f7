"""The GEMM kernel. Tiles of both operands pass through shared memory, and each thread sums a block in registers.

Operands are read through their fused views, so it is also convolution (implicit GEMM), and dequantizes as it loads.
"""

from typing import NamedTuple

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer_wgpu_gl._compile.kernels import matrix_gemm
from glinfer_wgpu_gl._compile.kernels.gemm_writer import GemmWriter, signed
from glinfer_wgpu_gl._compile.kernels.tilings import AnyTiling, MatrixTiling, Tiling
from glinfer_wgpu_gl._compile.kernels.workgroup import places_in_tile
from glinfer_wgpu_gl._compile.shader import LANES, Launch
from glinfer_wgpu_gl._compile.storage import scalar_type, vector_type
from glinfer_wgpu_gl._target import Target

#: Float32 sums of so many products of signed bytes are exact, and most GPUs multiply floats faster than integers.
EXACT_IN_FLOATS = 1024
#: These take an instruction or a few. An epilogue with any other is printed for some of a thread's sums, in a loop.
_SHORT_OPERATIONS = frozenset({"load", "cast", "add", "sub", "mul", "neg", "abs", "min", "max", "where"})
_QUADS_IN_A_TURN = 4


class _Share(NamedTuple):
    """One vector that a thread loads from a buffer, and then stores in a shared tile."""

    name: str
    load: str  # with {turn} left open
    stores: list[str]


def build(step: Step, target: Target) -> Launch:
    return launch(step, step.primitive.tiling, target)


def launch(step: Step, tiling: AnyTiling, target: Target) -> Launch:
    if isinstance(tiling, MatrixTiling):
        return matrix_gemm.launch(step, tiling, target)
    return _Writer(step, tiling, target).launch()


class _Writer(GemmWriter):
    def __init__(self, step: Step, tiling: Tiling, target: Target) -> None:
        super().__init__(step, tiling, tiling.threads)
        self.tiling = tiling
        #: With integer dot products, each level of a tile holds four bytes of the depth.
        self.per_level = 4 if self.has_bytes and target.features.integer_dot_products else 1
        as_floats = self.has_bytes and self.per_level == 1 and ir.upper_bound(self.depth) <= EXACT_IN_FLOATS
        self.tile_dtype = dtypes.FLOAT32 if as_floats else self.dtype
        self.tile_vector = vector_type(self.tile_dtype) or ""
        # The first tiles are fetched even if there is no depth.
        self.turns = ir.maximum(ir.ceil_div(self.depth, tiling.depth * self.per_level), 1)
        self.down, self.across = tiling.rows // tiling.thread_rows, tiling.columns // tiling.thread_columns
        self.sums = [(i, j) for i in range(tiling.thread_rows) for j in range(tiling.thread_columns // 4)]
        self.b_pitch = tiling.columns // 4
        self.prefetches = tiling.registers(prefetching=True) <= target.limits.registers
        self.loads_first &= tiling.slices == 1

    def launch(self) -> Launch:
        shader, tiling, vector = self.shader, self.tiling, self.tile_vector
        shader.shared("a_tile", scalar_type(self.tile_dtype), tiling.a_scalars)
        shader.shared("b_tile", vector, tiling.b_vectors)
        self._define_loads()
        with self.each_tile():
            self._place_thread()
            for i, j in self.sums:
                shader.line(f"{vector} sum{i}_{j} = {vector}({shader.literal(0, self.tile_dtype)});")
            self._loop()
            if tiling.slices == 1:
                self._finish()
            else:
                self._finish_slices()
        return self.done()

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
        shader, tiling, each = self.shader, self.tiling, self.per_level
        start = ir.variable("turn", self.turns) * tiling.depth

        def give(elements: list[ir.Expr]) -> None:
            if each > 1:
                shader.line(f"return ivec4({self.packed(elements)});")
            else:
                shader.line(f"return {shader.quad([ir.cast(signed(x), self.tile_dtype) for x in elements])};")

        with shader.block(f"{self.tile_vector} load_a(int batch, int row, int turn, int quad)"):
            row, first = ir.variable("row", self.rows), start + ir.variable("quad", tiling.depth // 4) * 4
            give([self.a_at(row, first * each + n) for n in range(4 * each)])
        shader.line("")
        with shader.block(f"{self.tile_vector} load_b(int batch, int quad, int turn, int level)"):
            level, quad = start + ir.variable("level", tiling.depth), ir.variable("quad", self.quads)
            give([self.b_at(level * each + n, quad * 4 + lane) for lane in range(4) for n in range(each)])
        shader.line("")

    def _as_sums(self, code: str) -> str:
        return code if self.tile_vector == self.vector else self.shader.let(self.vector, f"{self.vector}({code})")

    def _finish(self) -> None:
        per_row, names = self.tiling.thread_columns // 4, [f"sum{i}_{j}" for i, j in self.sums]
        each = _QUADS_IN_A_TURN if self._has_long_epilogue() else len(names)
        with self.in_turns([names[n : n + each] for n in range(0, len(names), each)]) as (turn, own):
            rows = [self._row(i if turn == "0" else f"{turn} * {each // per_row} + {i}") for i, _ in self.sums]
            quads = [f"first_quad + across + {j * self.across}" for _, j in self.sums]
            self.finish(list(zip(map(self._as_sums, own), rows, quads, strict=False)))

    def _has_long_epilogue(self) -> bool:
        nodes = ir.walk(self.step.epilogue.body) if self.step.epilogue else ()
        return any(node.args and node.dtype.kind == "f" and node.op not in _SHORT_OPERATIONS for node in nodes)

    def _shares(self) -> list[_Share]:
        shader, tiling = self.shader, self.tiling
        shares = []
        for n, (y, x) in enumerate(places_in_tile(tiling.rows, tiling.depth // 4, tiling.threads)):
            row = shader.let("int", self.clamped(f"first_row + {shader.value(y)}", self.rows, tiling.rows))
            # A is stored transposed, so that a thread reads all its rows at one depth together.
            at = shader.value(x * tiling.a_pitch + y)
            stores = [f"a_tile[{at} + {k * tiling.rows}] = next_a{n}.{lane};" for k, lane in enumerate(LANES)]
            shares.append(_Share(f"next_a{n}", f"load_a(batch, {row}, {{turn}}, {shader.value(x)})", stores))
        for n, (y, x) in enumerate(places_in_tile(tiling.depth, self.b_pitch, tiling.threads)):
            quad = shader.let("int", self.clamped(f"first_quad + {shader.value(x)}", self.quads, self.b_pitch))
            stores = [f"b_tile[{shader.value(y * self.b_pitch + x)}] = next_b{n};"]
            shares.append(_Share(f"next_b{n}", f"load_b(batch, {quad}, {{turn}}, {shader.value(y)})", stores))
        return shares

    def _loop(self) -> None:
        shader, shares = self.shader, self._shares()

        def fetch(turn: str, declare: bool = True) -> None:
            for share in shares:
                shader.line(f"{f'{self.tile_vector} ' * declare}{share.name} = {share.load.format(turn=turn)};")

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
                    shader.line(f"{scalar_type(self.tile_dtype)} a{i} = a_tile[a_at + {place}];")
                for j in range(tiling.thread_columns // 4):
                    shader.line(f"{self.tile_vector} b{j} = b_tile[b_at + {k * self.b_pitch + j * self.across}];")
                for i, j in self.sums:
                    dots = ", ".join(f"dotPacked4x8EXT(a{i}, b{j}.{lane})" for lane in LANES)
                    shader.line(f"sum{i}_{j} += {f'ivec4({dots})' if self.per_level > 1 else f'a{i} * b{j}'};")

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
                shader.line(f"finish(batch, {row}, {quad}, {self._as_sums(total)});")
