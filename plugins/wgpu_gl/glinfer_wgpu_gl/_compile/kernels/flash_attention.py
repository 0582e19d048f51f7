"""Flash attention: keys and values are read in tiles under an online softmax, so no score matrix is stored."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer_wgpu_gl._compile.kernels.attention_tilings import KEYS, TEAM, AttentionTiling, pitch
from glinfer_wgpu_gl._compile.kernels.attention_writer import LOWEST, AttentionWriter
from glinfer_wgpu_gl._compile.kernels.workgroup import places_in_tile
from glinfer_wgpu_gl._compile.shader import LANES, Launch, lanes_of


def launch(step: Step, tiling: AttentionTiling) -> Launch:
    return _Writer(step, tiling).launch()


class _Writer(AttentionWriter):
    def __init__(self, step: Step, tiling: AttentionTiling) -> None:
        teams, each, self.prefetches = tiling
        super().__init__(step, teams * TEAM)
        self.teams, self.own, self.tile = teams, range(each), teams * each
        self.depth_quads, self.width_quads = -(-self.depth // 4), -(-self.width // 4)
        self.depth_pitch, self.width_pitch = pitch(self.depth), pitch(self.width)
        self.parts = range(-(-self.width_quads // TEAM))

    def launch(self) -> Launch:
        shader, source = self.shader, self.source
        shader.shared("query_tile", "vec4", self.tile * self.depth_pitch)
        shader.shared("passing", "vec4", KEYS * max(self.depth_pitch, self.width_pitch))
        shader.shared("weights", "vec4", self.tile * (TEAM + 1))
        shader.shared("exchange", "float", self.tile * TEAM)
        self.define_loads()
        self.define_score()
        tiles = ir.ceil_div(self.queries, self.tile)
        with shader.main(self.heads * tiles):
            head, tile = ir.unflatten(ir.variable("group", self.heads * tiles), (self.heads, tiles))
            shader.line(f"int head = {shader.value(head)};")
            shader.line(f"int first_query = {shader.value(tile * self.tile)};")
            shader.line(f"int team = thread >> 3u;\nint member = thread & {TEAM - 1};")
            self._fetch("query", "first_query", self.tile, self.depth_quads)
            self.declare_visible_keys("first_query", f"first_query + {self.tile - 1}")
            self._prefetch_keys("first_visible", declare=True)
            self._place("query_tile", "query", self.tile, self.depth_quads, self.depth_pitch)
            for i in self.own:
                shader.line(f"int row{i} = team + {i * self.teams};\nfloat peak{i} = {LOWEST};\nfloat total{i} = 0.0;")
                for j in self.parts:
                    shader.line(f"vec4 sum{i}_{j} = vec4(0.0);")
            if source.weight_cast is not None:
                self._total_first()
            with self._each_key_tile():
                self._score_keys()
                self._weigh()
                self._add_values()
            self._finish()
        return self.done()

    def _each_key_tile(self) -> AbstractContextManager[object]:
        return self.shader.block(f"for (int first_key = first_visible; first_key < end_visible; first_key += {KEYS})")

    def _total_first(self) -> None:
        """A first pass over the keys, for each row's maximum and sum: a weight can be cast only once it is final."""
        with self._each_key_tile():
            self._score_keys()
            self._prefetch_keys()
            for i in self.own:
                with self.shader.block(""):
                    self._update_total(i)
        self.shader.line("barrier();")
        self._prefetch_keys("first_visible")
        self._exchange_totals()
        for i in self.own:
            self._add_totals(i)

    def _shares(self, rows: int, quads: int) -> Iterator[tuple[int, str, str]]:
        """The number, row and column of each vector that a thread copies into a tile."""
        for n, (row, quad) in enumerate(places_in_tile(rows, quads, self.threads)):
            yield n, self.shader.value(row), self.shader.value(quad)

    def _fetch(self, operand: str, first: str, rows: int, quads: int, declare: bool = True) -> None:
        for n, row, quad in self._shares(rows, quads):
            self.shader.line(f"{'vec4 ' * declare}{operand}{n} = load_{operand}(head, {first} + {row}, {quad});")

    def _place(self, array: str, operand: str, rows: int, quads: int, row_pitch: int) -> None:
        for n, row, quad in self._shares(rows, quads):
            self.shader.line(f"{array}[{row} * {row_pitch} + {quad}] = {operand}{n};")

    def _score_keys(self) -> None:
        shader = self.shader
        if not self.prefetches:
            self._fetch("key", "first_key", KEYS, self.depth_quads)
        self._place("passing", "key", KEYS, self.depth_quads, self.depth_pitch)
        shader.line("barrier();")
        if self.prefetches:
            shader.line("// The values are on their way while the keys are scored, and then the next keys.")
            self._fetch("value", "first_key", KEYS, self.width_quads)
        for i in self.own:
            shader.line(f"vec4 scores{i} = vec4(0.0);")
        for quad in range(self.depth_quads):
            with shader.block(""):
                for n in range(4):
                    shader.line(
                        f"vec4 k{n} = passing[member * {self.depth_pitch} + {n * TEAM * self.depth_pitch + quad}];"
                    )
                for i in self.own:
                    shader.line(f"vec4 q{i} = query_tile[row{i} * {self.depth_pitch} + {quad}];")
                    for lane in LANES:
                        shader.line(f"scores{i} += q{i}.{lane} * vec4({', '.join(f'k{n}.{lane}' for n in range(4))});")
        for i in self.own:
            scored = (
                f"score_of(head, first_query + row{i}, first_key + member + {n * TEAM}, scores{i}.{lane})"
                for n, lane in enumerate(LANES)
            )
            shader.line(f"scores{i} = vec4({', '.join(scored)});")
            highest = f"max(max(scores{i}.x, scores{i}.y), max(scores{i}.z, scores{i}.w))"
            shader.line(f"exchange[row{i} * {TEAM} + member] = {highest};")
        shader.line("barrier();")

    def _weigh(self) -> None:
        shader = self.shader
        if not self.prefetches:
            self._fetch("value", "first_key", KEYS, self.width_quads)
        for n, row, _ in self._shares(KEYS, self.width_quads):
            shader.line(f"value{n} = first_key + {row} < {shader.size(self.keys)} ? value{n} : vec4(0.0);")
        self._place("passing", "value", KEYS, self.width_quads, self.width_pitch)
        self._prefetch_keys()
        for i in self.own:
            with shader.block(""):
                if (dtype := self.source.weight_cast) is None:
                    self._update_total(i)
                    shader.line(f"weights[row{i} * {TEAM + 1} + member] = weight;")
                    for j in self.parts:
                        shader.line(f"sum{i}_{j} *= fading;")
                else:
                    shader.line(f"vec4 weight = exp(scores{i} - vec4(peak{i})) / total{i};")
                    rounded = shader.quad([ir.cast(lane, dtype) for lane in lanes_of("weight", dtypes.FLOAT32)])
                    shader.line(f"weights[row{i} * {TEAM + 1} + member] = {rounded};")
        shader.line("barrier();")

    def _prefetch_keys(self, first: str = f"first_key + {KEYS}", declare: bool = False) -> None:
        if self.prefetches:
            self._fetch("key", first, KEYS, self.depth_quads, declare)

    def _update_total(self, i: int) -> None:
        """Take a tile's scores into a row's running maximum and sum. It declares `weight` and `fading`."""
        shader = self.shader
        shader.line(f"float peak = peak{i};")
        for member in range(TEAM):
            shader.line(f"peak = max(peak, exchange[row{i} * {TEAM} + {member}]);")
        shader.line(f"float fading = exp(peak{i} - peak);\nvec4 weight = exp(scores{i} - vec4(peak));")
        shader.line(f"peak{i} = peak;\ntotal{i} = total{i} * fading + weight.x + weight.y + weight.z + weight.w;")

    def _exchange_totals(self) -> None:
        for i in self.own:
            self.shader.line(f"exchange[row{i} * {TEAM} + member] = total{i};")
        self.shader.line("barrier();")

    def _add_totals(self, i: int) -> None:
        self.shader.line(f"total{i} = {' + '.join(f'exchange[row{i} * {TEAM} + {n}]' for n in range(TEAM))};")

    def _add_values(self) -> None:
        shader = self.shader
        quads = [shader.let("int", f"min(member + {j * TEAM}, {self.width_quads - 1})") for j in self.parts]
        for member in range(TEAM):
            with shader.block(""):
                for i in self.own:
                    shader.line(f"vec4 w{i} = weights[row{i} * {TEAM + 1} + {member}];")
                for n, lane in enumerate(LANES):
                    for j in self.parts:
                        shader.line(f"vec4 u{n}_{j} = passing[{(member + n * TEAM) * self.width_pitch} + {quads[j]}];")
                        for i in self.own:
                            shader.line(f"sum{i}_{j} += w{i}.{lane} * u{n}_{j};")
        shader.line("barrier();")

    def _finish(self) -> None:
        shader, is_normalised = self.shader, self.source.weight_cast is not None
        if not is_normalised:
            self._exchange_totals()
        for i in self.own:
            if not is_normalised:
                self._add_totals(i)
            for j in self.parts:
                inside = (
                    f"first_query + row{i} < {shader.size(self.queries)} && member + {j * TEAM} < {self.width_quads}"
                )
                with shader.block(f"if ({inside})"):
                    query = shader.index("query", f"first_query + row{i}", self.queries)
                    quad = shader.index("quad", f"member + {j * TEAM}", self.width_quads)
                    mixed = f"sum{i}_{j}" if is_normalised else f"sum{i}_{j} / total{i}"
                    shader.store_quad(self.indices(query, quad), self.normalized(mixed, f"total{i}"))
