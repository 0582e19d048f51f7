"""Flash attention on matrix units, in halves with float32 sums.

Each subgroup has one or two fragments' rows of queries. Only memory tells which lane has which element of a fragment,
so the scores pass through the subgroup's strip of shared memory, and a few lanes share each row's softmax there.
"""

import itertools
from contextlib import AbstractContextManager
from typing import NamedTuple

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer_wgpu_gl._compile.kernels.attention_writer import LOWEST, AttentionWriter
from glinfer_wgpu_gl._compile.kernels.fragments import Fragments, Tile
from glinfer_wgpu_gl._compile.kernels.workgroup import places_in_tile
from glinfer_wgpu_gl._compile.shader import Launch, lanes_of
from glinfer_wgpu_gl._compile.storage import as_halves
from glinfer_wgpu_gl._compile.variants import Ladder, Switch, Work
from glinfer_wgpu_gl._target import Features, Target

#: The sums are scaled down only when a row's greatest score has grown by more than this, which a half can hold.
_HEADROOM = 5.0


class Tiling(NamedTuple):
    subgroups: int
    keys: int  # in a tile
    down: int = 1  # a subgroup's fragments of queries
    #: Whether the queries stay in registers, and not in shared memory.
    holds_queries: bool = True


#: Eight subgroups are fastest, if their registers let them share a core.
_SHAPES = [Tiling(8, 32), Tiling(4, 32), Tiling(2, 32)]
_WIDEST_FOR_EIGHT = 64


def tiling(source: T.Attention, target: Target) -> Tiling | None:
    """The best tiling within the limits, or None if there is none."""
    limits, is_wide = target.limits, max(int(source.q.shape[-1]), int(source.v.shape[-1])) > _WIDEST_FOR_EIGHT
    holds_queries = 5 * int(source.q.shape[-1]) // 2 + 40 <= limits.registers  # fitted to AMD's compiler
    shapes = (shape._replace(holds_queries=holds_queries) for shape in _SHAPES[2 if limits.is_a_cpu else is_wide :])
    return next((shape for shape in shapes if _fits(source, shape, target)), None)


def build(step: Step, tiling: Tiling, target: Target) -> Work:
    """The tiling, or where there are queries enough for half the cores, one with twice as many in a workgroup."""
    source, taller, limits = step.primitive, tiling._replace(down=2), target.limits
    if tiling != _SHAPES[0] or limits.has_a_register_budget or not _fits(source, taller, target):
        return launch(step, tiling, target.features)
    rows = _tiles(source, tiling, target.features)[2].lines * tiling.subgroups
    return Switch(
        [Ladder(source.q.shape[-2], [rows]), Ladder(ir.product(source.q.shape[:-1]), [rows * limits.cores])],
        lambda queries, in_all: taller if queries > rows and in_all > rows * limits.cores else tiling,
        lambda chosen: launch(step, chosen, target.features),
    )


def _fits(source: T.Attention, tiling: Tiling, target: Target) -> bool:
    lanes, limits, (*_, strip) = target.features.subgroup_size, target.limits, _tiles(source, tiling, target.features)
    shared = 16 * (strip.start + tiling.subgroups * strip.lines * strip.pitch)
    divides = lanes % strip.lines == 0 and tiling.keys * strip.lines % (8 * lanes) == 0
    return divides and tiling.subgroups * lanes <= limits.invocations and shared <= limits.shared_bytes


def _tiles(source: T.Attention, tiling: Tiling, features: Features) -> tuple[Tile, Tile, Tile]:
    """Those of the keys and the values, and the first subgroup's strip. Rows are padded to whole fragments."""
    unit = features.matrix("float16")
    assert unit is not None
    depth, width = (-(-int(x.shape[-1]) // n) * n for x, n in ((source.q, unit.depth), (source.v, unit.columns)))
    keys = Tile(0, tiling.keys, depth // 8)
    values = Tile(keys.end, tiling.keys, width // 8)
    parts = tiling.keys // 4, depth // 8  # the scores and the queries
    return keys, values, Tile(values.end, tiling.down * unit.rows, max(parts) if tiling.holds_queries else sum(parts))


def launch(step: Step, tiling: Tiling, features: Features) -> Launch:
    return _Writer(step, tiling, features).launch()


class _Writer(AttentionWriter):
    def __init__(self, step: Step, tiling: Tiling, features: Features) -> None:
        self.tiling, self.lanes = tiling, features.subgroup_size
        super().__init__(step, tiling.subgroups * self.lanes)
        self.fragments = Fragments(self.shader, features, "float16")
        self.unit = unit = self.fragments.shape
        self.key_tile, self.value_tile, self.strip = _tiles(self.source, tiling, features)
        self.rows, self.down = self.strip.lines, range(tiling.down)
        self.parts = self.lanes // self.rows  # the lanes that share a row
        self.own = range(tiling.keys // 4 // self.parts)  # each one's vectors of scores
        self.queries_at = 0 if tiling.holds_queries else tiling.keys // 4
        self.across = range(8 * self.value_tile.blocks // unit.columns)

    def launch(self) -> Launch:
        shader, strip = self.shader, self.strip
        shader.shared("tiles", "uvec4", strip.start + self.tiling.subgroups * strip.lines * strip.pitch)
        self.define_loads(as_halves=True)
        self.define_scores()
        rows = self.tiling.subgroups * self.rows
        tiles = ir.ceil_div(self.queries, rows)
        with shader.main(self.heads * tiles):
            # The last queries come first, since under a causal mask they have the most work.
            head, tile = ir.unflatten(ir.variable("group", self.heads * tiles), (self.heads, tiles))
            shader.line(
                f"int head = {shader.value(head)};\nint first_query = {shader.value((tiles - 1 - tile) * rows)};"
            )
            shader.line(f"int own_query = first_query + int(gl_SubgroupID) * {self.rows};")
            shader.line(f"int strip = {strip.start} + int(gl_SubgroupID) * {strip.lines * strip.pitch};")
            shader.line(f"int lane = int(gl_SubgroupInvocationID);\nint part = lane / {self.rows};")
            shader.line(f"int line = strip + lane % {self.rows} * {strip.pitch};")
            self.declare_visible_keys("first_query", f"first_query + {rows - 1}")
            shader.line(f"first_visible &= ~3;\nfloat peak = {LOWEST};\nfloat total = 0.0;")
            self._fetch_queries()
            for i, j in itertools.product(self.down, self.across):
                self.fragments.zero(f"sum{i}_{j}")
            if self.source.weight_cast is not None:
                self._total_first()
            self._fetch("first_visible", declare=True)
            with self._each_tile():
                self._score_keys()
                self._weigh()
                self._add_values()
            self._finish()
        return self.done()

    def _each_tile(self) -> AbstractContextManager[object]:
        return self.shader.block(
            f"for (int first_key = first_visible; first_key < end_visible; first_key += {self.tiling.keys})"
        )

    def _load(self, name: str, row: str, block: ir.Expr, width: int) -> str:
        shader, blocks = self.shader, -(-width // 8)
        code = f"load_{name}(head, {row}, {shader.value(ir.apply('min', block, blocks - 1))})"
        return code if ir.within(block, blocks) else f"{shader.value(block < blocks)} ? {code} : uvec4(0u)"

    def _fetch_queries(self) -> None:
        shader, pitch = self.shader, self.strip.pitch
        for row, block in places_in_tile(self.rows, self.key_tile.blocks, self.lanes, "lane"):
            load = self._load("query", f"own_query + {shader.value(row)}", block, self.depth)
            shader.line(f"tiles[strip + {shader.value(row * pitch + block + self.queries_at)}] = {load};")
        shader.line("subgroupBarrier();")
        if self.tiling.holds_queries:
            self._load_queries()

    def _load_queries(self) -> None:
        for i, k in itertools.product(self.down, range(0, 8 * self.key_tile.blocks, self.unit.depth)):
            self.fragments.load(f"query{i}_{k}", "A", self._in_strip(i, self.queries_at + k // 8), self.strip.pitch)

    def _in_strip(self, fragment: int, block: int) -> str:
        return f"strip + {fragment * self.unit.rows * self.strip.pitch + block}"

    def _shares(self) -> list[tuple[str, str, ir.Expr, ir.Expr, Tile]]:
        """For each block that a thread copies: its variable, its operand, its line and place there, and its tile."""
        tiles = (("key", self.key_tile), ("value", self.value_tile))
        return [
            (f"{name}{n}", name, line, block, tile)
            for name, tile in tiles
            for n, (line, block) in enumerate(places_in_tile(tile.lines, tile.blocks, self.threads))
        ]

    def _fetch(self, first: str, *, declare: bool = False) -> None:
        for variable, name, line, block, _ in self._shares():
            load = self._load(
                name, f"{first} + {self.shader.value(line)}", block, self.depth if name == "key" else self.width
            )
            self.shader.line(f"{'uvec4 ' * declare}{variable} = {load};")

    def _score_keys(self) -> None:
        """Declare this lane's `scores` in a tile, and `greatest`, the row's maximum so far."""
        shader, fragments, unit, keys = self.shader, self.fragments, self.unit, self.key_tile
        shader.line("barrier();")
        for variable, name, line, block, tile in self._shares():
            is_real = f"first_key + {shader.value(line)} < {shader.size(self.keys)}"
            value = variable if name == "key" else f"{is_real} ? {variable} : uvec4(0u)"
            shader.line(f"tiles[{shader.value(line * tile.pitch + block + tile.start)}] = {value};")
        shader.line("barrier();")
        self._fetch(f"first_key + {self.tiling.keys}")
        if not self.tiling.holds_queries:
            self._load_queries()
        for first in range(0, self.tiling.keys, unit.columns):
            for i in self.down:
                fragments.zero(f"products{i}_{first}")
            for k in range(0, 8 * keys.blocks, unit.depth):
                fragments.load(f"keys{first}_{k}", "B", str(first * keys.pitch + k // 8), keys.pitch, by_columns=True)
                for i in self.down:
                    fragments.multiply(f"products{i}_{first}", f"query{i}_{k}", f"keys{first}_{k}")
        for i, first in itertools.product(self.down, range(0, self.tiling.keys, unit.columns)):
            fragments.store(f"products{i}_{first}", self._in_strip(i, first // 4), self.strip.pitch)
        shader.line(f"subgroupBarrier();\nint own_quad = part * {len(self.own)};\nvec4 peaks = vec4(peak);")
        for n in self.own:
            place = f"own_query + lane % {self.rows}, first_key / 4 + own_quad + {n}"
            shader.line(f"vec4 scores{n} = scores_of(head, {place}, uintBitsToFloat(tiles[line + own_quad + {n}]));")
            shader.line(f"peaks = max(peaks, scores{n});")
        shader.line("float greatest = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));")
        self._across_a_row("greatest = max(greatest, subgroupShuffleXor(greatest, {}u));")
        shader.line("subgroupBarrier();")

    def _across_a_row(self, statement: str) -> None:
        for n in range(self.parts.bit_length() - 1):
            self.shader.line(statement.format(self.rows << n))

    def _total_first(self) -> None:
        """A first pass over the keys, for each row's maximum and sum: a weight can be cast only once it is final."""
        with self.shader.block(""):
            self._fetch("first_visible", declare=True)
            with self._each_tile():
                self._score_keys()
                weights = " + ".join(f"exp(scores{n} - vec4(greatest))" for n in self.own)
                self.shader.line(f"total = total * exp(peak - greatest) + dot({weights}, vec4(1.0));\npeak = greatest;")
        self._across_a_row("total += subgroupShuffleXor(total, {}u);")

    def _weigh(self) -> None:
        shader, dtype = self.shader, self.source.weight_cast
        if dtype is None:
            # The barriers stay outside the branches: lavapipe needs all subgroups to meet the same number of them.
            shader.line(f"bool rescales = subgroupAny(greatest > peak + {_HEADROOM});")
            with shader.block("if (rescales)"):
                shader.line("float fading = exp(peak - greatest);\npeak = greatest;\ntotal *= fading;")
                with shader.block("if (part == 0)"):
                    for n in range(self.unit.columns // 4):
                        shader.line(f"tiles[line + {n}] = floatBitsToUint(vec4(fading));")
            shader.line("subgroupBarrier();")
            with shader.block("if (rescales)"):
                for i in self.down:
                    self.fragments.load(f"fadings{i}", "Accumulator", self._in_strip(i, 0), self.strip.pitch)
                    shader.line("\n".join(f"sum{i}_{j} = sum{i}_{j} * fadings{i};" for j in self.across))
            shader.line("subgroupBarrier();")
        for n in self.own:
            shader.line(f"vec4 weights{n} = exp(scores{n} - vec4(peak)){'' if dtype is None else ' / total'};")
            if dtype is not None:
                shader.line(
                    f"weights{n} = {shader.quad([ir.cast(x, dtype) for x in lanes_of(f'weights{n}', dtypes.FLOAT32)])};"
                )
        if dtype is None:
            shader.line(f"total += dot({' + '.join(f'weights{n}' for n in self.own)}, vec4(1.0));")
        for n in self.own[::2]:
            shader.line(f"tiles[line + own_quad / 2 + {n // 2}] = {as_halves(f'weights{n}', f'weights{n + 1}')};")
        shader.line("subgroupBarrier();")

    def _add_values(self) -> None:
        fragments, values = self.fragments, self.value_tile
        for k in range(0, self.tiling.keys, self.unit.depth):
            for i in self.down:
                fragments.load(f"shares{i}_{k}", "A", self._in_strip(i, k // 8), self.strip.pitch)
            for j in self.across:
                place = values.start + k * values.pitch + j * self.unit.columns // 8
                fragments.load(f"values{k}_{j}", "B", str(place), values.pitch)
                for i in self.down:
                    fragments.multiply(f"sum{i}_{j}", f"shares{i}_{k}", f"values{k}_{j}")

    def _finish(self) -> None:
        shader, unit, pitch, quads = self.shader, self.unit, self.strip.pitch, -(-self.width // 4)
        is_normalised, at_once = self.source.weight_cast is not None, self.tiling.keys // unit.columns
        if not is_normalised:
            self._across_a_row("total += subgroupShuffleXor(total, {}u);")
        for first in self.across[::at_once]:
            fragments = self.across[first : first + at_once]
            shader.line("subgroupBarrier();")
            for i, j in itertools.product(self.down, fragments):
                self.fragments.store(f"sum{i}_{j}", self._in_strip(i, (j - first) * unit.columns // 4), pitch)
            shader.line("subgroupBarrier();")
            for row, column in places_in_tile(self.rows, len(fragments) * unit.columns // 4, self.lanes, "lane"):
                weight = shader.let("float", f"subgroupShuffle(total, uint({shader.value(row)}))")
                own, place = f"own_query + {shader.value(row)}", shader.value(column + first * unit.columns // 4)
                with shader.block(f"if ({own} < {shader.size(self.queries)} && {place} < {quads})"):
                    sums = f"uintBitsToFloat(tiles[strip + {shader.value(row * pitch + column)}])"
                    indices = self.indices(shader.index("query", own, self.queries), shader.index("quad", place, quads))
                    shader.store_quad(indices, self.normalized(sums if is_normalised else f"{sums} / {weight}", weight))
