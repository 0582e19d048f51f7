"""Attention for a few queries, as in decoding (flash decoding).

The keys are split among workgroups, and heads that share keys share a workgroup, which reads them once. A second
kernel merges the splits. In both, threads form lanes, and each thread of a lane has one vector of a row.
"""

import dataclasses
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Primitive, Tensor
from glinfer_wgpu_gl._compile.kernels.attention_writer import LOWEST, AttentionWriter, normalized
from glinfer_wgpu_gl._compile.kernels.quantized import varies_with
from glinfer_wgpu_gl._compile.kernels.workgroup import largest_workgroup, power_of_two
from glinfer_wgpu_gl._compile.shader import LANES, Launch, Shader, lanes_of
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Limits, Target

_WIDEST, _MOST_SPLITS, _MOST_SHARING = 256, 64, 8
_ROWS_PER_CORE = 8


@dataclass(frozen=True, eq=False)
class SplitAttention(T.Attention):
    """[*batch, queries, splits, width + 4]: a split's weighted sum of values, greatest score and total weight."""


@dataclass(frozen=True, eq=False)
class MergedSplits(Primitive):
    splits: Tensor
    zero_if_masked: bool


def fits(source: T.Attention, target: Target) -> bool:
    """A weight can be cast only once it is final, which it is in no split."""
    has_bindings = len(set(source.operands)) < target.limits.bindings
    widths_fit = all(isinstance(x.shape[-1], int) and x.shape[-1] <= _WIDEST for x in (source.q, source.v))
    return has_bindings and widths_fit and source.weight_cast is None


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    source = tensor.source
    assert isinstance(source, T.Attention)
    rows, keys = ir.product(source.q.shape[:-1]), source.k.shape[-2]
    threads, lane = _threads(target.limits), _lane(source.q.shape[-1], source.v.shape[-1])
    tiles = ir.ceil_div(keys, 4 * threads // lane)
    filling = ir.minimum(ir.quotient_or_zero(_ROWS_PER_CORE * target.limits.cores, rows), _MOST_SPLITS)
    splits = ir.maximum(ir.minimum(tiles, filling), ir.maximum(ir.ceil_div(tiles, MAX_ITERATIONS), 1))
    shape = (*tensor.shape[:-1], ir.opaque(splits), ir.ceil_div(tensor.shape[-1], 4) * 4 + 4)
    fields = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
    partial = Tensor(shape, dtypes.FLOAT32, SplitAttention(**fields))
    return Tensor(tensor.shape, tensor.dtype, MergedSplits(partial, source.zero_if_masked))


def _threads(limits: Limits) -> int:
    return 64 if limits.is_a_cpu else largest_workgroup(limits) if limits.shared_bytes >= 32768 else 128


def _lane(*widths: ir.Size) -> int:
    """The threads in a lane."""
    return max(power_of_two(-(-int(width) // 4)) for width in (*widths, 32))


def build(step: Step, target: Target) -> Launch:
    return _Writer(step, target.limits).launch()


class _Writer(AttentionWriter):
    def __init__(self, step: Step, limits: Limits) -> None:
        super().__init__(step, _threads(limits))
        self.lane = _lane(self.depth, self.width)
        self.lanes, self.splits = self.threads // self.lane, step.output.shape[-2]
        room = (limits.shared_bytes - 2048) // (16 * self.lanes * (self.lane + 2))
        self.sharing = range(self._heads_that_share_keys(min(room, _MOST_SHARING, (limits.registers - 40) // 10)))

    def _heads_that_share_keys(self, most: int) -> int:
        *outer, heads = self.batch_shape or [1]
        for count in range(most, 1, -1):
            if isinstance(heads, int) and heads % count == 0:
                member = ir.variable("member", count)
                head = ir.variable("family", heads // count) * count + member
                at = (*ir.variables(outer, "b"), head, ir.variable("key", self.keys))
                operands = self.source.k, self.source.v
                if not any(
                    varies_with(self.step.read(x, (*at, ir.variable("d", x.shape[-1]))), member) for x in operands
                ):
                    return count
        return 1

    def launch(self) -> Launch:
        shader, count, tile = self.shader, len(self.sharing), 4 * self.lanes
        shader.shared("passing", "vec4", count * self.lanes * (self.lane + 1))
        shader.shared("scores", "vec4", count * self.lanes)
        self.define_loads()
        self.define_scores()
        grid = self.heads // count, self.queries, self.splits
        with shader.main(ir.product(grid)):
            family, query, split = ir.unflatten(ir.variable("group", ir.product(grid)), grid)
            shader.line(f"int first_head = {shader.value(family * count)};")
            shader.line(f"int own_query = {shader.value(query)};\nint split = {shader.value(split)};")
            shader.line(f"int lane = thread / {self.lane};\nint member = thread % {self.lane};")
            self._declare_range(tile)
            for n in self.sharing:
                shader.line(f"vec4 query{n} = load_query(first_head + {n}, own_query, {self._part(self.depth)});")
                shader.line(f"float peak{n} = {LOWEST};\nfloat total{n} = 0.0;\nvec4 sum{n} = vec4(0.0);")
            with shader.block(f"for (int first_key = start; first_key < end; first_key += {tile})"):
                self._take_tile()
            self._store()
        return self.done()

    def _part(self, width: int) -> str:
        return f"min(member, {-(-width // 4) - 1})"

    def _declare_range(self, tile: int) -> None:
        """Declare `start` and `end`: this split's share of the keys that any of its heads sees, in whole tiles."""
        shader, splits = self.shader, self.shader.size(self.splits)
        shader.line(f"int start = {shader.size(self.keys)};\nint end = 0;")
        for n in self.sharing:
            with shader.block(""):
                shader.line(f"int head = first_head + {n};")
                self.declare_visible_keys("own_query", "own_query")
                shader.line("start = min(start, first_visible & ~3);\nend = max(end, end_visible);")
        shader.line(f"int share = (max(end - start, 0) + {splits} * {tile} - 1) / ({splits} * {tile}) * {tile};")
        shader.line("start += split * share;\nend = min(end, start + share);")

    def _take_tile(self) -> None:
        shader, pitch = self.shader, self.lane + 1
        for name, width in (("key", self.depth), ("value", self.width)):
            for n in range(4):
                shader.line(
                    f"vec4 {name}{n} = load_{name}(first_head, first_key + 4 * lane + {n}, {self._part(width)});"
                )
        for n in self.sharing:
            products = ", ".join(f"dot(query{n}, key{key})" for key in range(4))
            shader.line(f"passing[(lane + {n * self.lanes}) * {pitch} + member] = vec4({products});")
        shader.line("barrier();")
        with shader.block(f"if (thread < {len(self.sharing) * self.lanes})"):
            products = " + ".join(f"passing[thread * {pitch} + {n}]" for n in range(-(-self.depth // 4)))
            head, quad = f"first_head + thread / {self.lanes}", f"first_key / 4 + thread % {self.lanes}"
            shader.line(f"scores[thread] = scores_of({head}, own_query, {quad}, {products});")
        shader.line("barrier();")
        for n in range(4):
            shader.line(f"value{n} = first_key + 4 * lane + {n} < {shader.size(self.keys)} ? value{n} : vec4(0.0);")
        for n in self.sharing:
            with shader.block(""):
                _take_four(shader, str(n), f"scores[lane + {n * self.lanes}]", "vec4(1.0)")

    def _store(self) -> None:
        shader, quads = self.shader, -(-self.width // 4)
        shader.line("barrier();")
        for n in self.sharing:
            _offer(shader, str(n), n * self.lanes, self.lane)
        shader.line("barrier();")
        with shader.block(f"for (int own = lane; own < {len(self.sharing)}; own += {self.lanes})"):
            _gather(shader, f"own * {self.lanes}", self.lanes, self.lane)
            shader.index("head", "first_head + own", self.heads)
            row = (*self.batch, ir.variable("own_query", self.queries), ir.variable("split", self.splits))
            shader.line("vec4 weights = vec4(peak, total, 0.0, 0.0);")
            with shader.block(f"if (member < {quads})"):
                quad = shader.index("quad", "member", quads)
                shader.store_quad([(*row, quad * 4 + n) for n in range(4)], lanes_of("sum", dtypes.FLOAT32))
            with shader.block("if (member == 0)"):
                ends = [(*row, ir.as_index(quads * 4 + n)) for n in range(4)]
                shader.store_quad(ends, lanes_of("weights", dtypes.FLOAT32))


def _take_four(shader: Shader, n: str, scores: str, totals: str) -> None:
    """Take `value0` to `value3` into a thread's online softmax, given their scores and the weight that each holds."""
    shader.line(f"vec4 own_scores = {scores};")
    shader.line(
        f"float greatest = max(peak{n}, max(max(own_scores.x, own_scores.y), max(own_scores.z, own_scores.w)));"
    )
    shader.line(f"float fading = exp(peak{n} - greatest);\nvec4 weights = exp(own_scores - vec4(greatest));")
    shader.line(f"peak{n} = greatest;\ntotal{n} = total{n} * fading + dot(weights, {totals});")
    shader.line(f"sum{n} = sum{n} * fading + {' + '.join(f'weights.{x} * value{key}' for key, x in enumerate(LANES))};")


def _offer(shader: Shader, n: str, first: int, lane: int) -> None:
    """Put a thread's online softmax into shared memory."""
    shader.line(f"passing[(lane + {first}) * {lane + 1} + member] = sum{n};")
    with shader.block("if (member == 0)"):
        shader.line(f"scores[lane + {first}] = vec4(peak{n}, total{n}, 0.0, 0.0);")


def _gather(shader: Shader, first: str, lanes: int, lane: int) -> None:
    """Declare `peak`, `total` and `sum`, which merge what the lanes offered."""
    shader.line(f"int offered = {first};\nfloat peak = {LOWEST};\nfloat total = 0.0;\nvec4 sum = vec4(0.0);")
    shader.line("\n".join(f"peak = max(peak, scores[offered + {n}].x);" for n in range(lanes)))
    for n in range(lanes):
        shader.line(f"float fading{n} = exp(scores[offered + {n}].x - peak);")
        shader.line(f"total += fading{n} * scores[offered + {n}].y;")
        shader.line(f"sum += fading{n} * passing[(offered + {n}) * {lane + 1} + member];")


def build_merge(step: Step, target: Target) -> Launch:
    source: MergedSplits = step.primitive
    *outer, splits, _ = source.splits.shape
    threads, lane, quads = _threads(target.limits), _lane(step.output.shape[-1]), -(-int(step.output.shape[-1]) // 4)
    shader, rows, lanes = Shader(step, threads), ir.product(outer), threads // lane
    shader.shared("passing", "vec4", lanes * (lane + 1))
    shader.shared("scores", "vec4", lanes)
    row = ir.unflatten(ir.variable("group", rows), outer)
    with shader.block("vec4 load_split(int group, int any_split, int quad)"):
        split = shader.index("split", f"min(any_split, {shader.size(splits - 1)})", splits)
        elements = [step.read(source.splits, (*row, split, ir.variable("quad", quads + 1) * 4 + n)) for n in range(4)]
        shader.line(f"return any_split < {shader.size(splits)} ? {shader.quad(elements)} : vec4(0.0);")
    shader.line("")
    with shader.main(rows):
        shader.line(f"int lane = thread / {lane};\nint member = thread % {lane};")
        shader.line(f"float peak0 = {LOWEST};\nfloat total0 = 0.0;\nvec4 sum0 = vec4(0.0);")
        with shader.block(f"for (int first = 4 * lane; first < {shader.size(splits)}; first += {4 * lanes})"):
            for n in range(4):
                shader.line(f"vec4 value{n} = load_split(group, first + {n}, min(member, {quads - 1}));")
                shader.line(f"vec4 weights{n} = load_split(group, first + {n}, {quads});")
            peaks = ", ".join(f"first + {n} < {shader.size(splits)} ? weights{n}.x : {LOWEST}" for n in range(4))
            _take_four(shader, "0", f"vec4({peaks})", f"vec4({', '.join(f'weights{n}.y' for n in range(4))})")
        _offer(shader, "0", 0, lane)
        shader.line("barrier();")
        with shader.block(f"if (thread < {quads})"):
            _gather(shader, "0", lanes, lane)
            quad = shader.index("quad", "thread", quads)
            results = normalized(shader, "sum / total", "total", source.zero_if_masked)
            shader.store_quad([(*row, quad * 4 + n) for n in range(4)], results)
    return shader.launch(2 * source.splits.size)
