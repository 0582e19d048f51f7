"""The GEMV kernel for 4-bit and 8-bit weights: a few rows of activations, times a matrix that is read once.

Teams of threads each take a few of the matrix's columns, and a thread takes 16 bytes of each of those at a time.
"""

import itertools
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer.backend import Step
from glinfer.ir import Constant, Expr, Primitive, Size, Tensor
from glinfer_wgpu_gl._compile.kernels.quantized import Quantized, quantized, varies_with
from glinfer_wgpu_gl._compile.kernels.rows import normalize_first_row
from glinfer_wgpu_gl._compile.kernels.workgroup import largest_workgroup, places_in_tile, power_of_two
from glinfer_wgpu_gl._compile.shader import LANES, Launch, Shader
from glinfer_wgpu_gl._compile.variants import Ladder, Switch, Work
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._target import Limits, Target

MOST_ROWS = 4
_MANTISSA = 23
#: Each workgroup repeats a fused norm. With more workgroups than this for each core, a dispatch for it costs less.
_MOST_NORMS_PER_CORE = 16


@dataclass(frozen=True, eq=False)
class QuantizedGemv(Primitive):
    """A MatMul of a few rows by a matrix that `suits`."""

    a: Tensor
    b: Tensor

    def flops_each(self) -> Size:
        return 2 * self.a.shape[-1]


def can_gate(step: Step, limits: Limits) -> bool:
    """Whether a workgroup can take vectors of columns in pairs, one from each half of the matrix."""
    writer = _Writer(step, 1, limits)
    return writer.columns % 8 == 0 and writer.teams * writer.each >= 8


def has_room_for_a_norm(step: Step, limits: Limits) -> bool:
    """Whether a product of one row can hold that row in shared memory, and gains by computing it."""
    writer = _Writer(step, 1, limits)
    floats = 4 * writer.blocks * (writer.quads + 1) + 8 * writer.threads  # the row, and what the sums pass through
    return 4 * floats <= limits.shared_bytes and writer.groups <= _MOST_NORMS_PER_CORE * limits.cores


def suits(b: Tensor) -> bool:
    """Whether a matrix is quantized, with each column in whole blocks of 16 bytes, and one scale for each word."""
    if b.ndim != 2 or b.depends or b.dtype.kind != "f":
        return False
    parts = quantized(b[ir.variables(b.shape)])
    if parts is None or parts.scale is None or not isinstance(source := parts.level.value.source, Constant):
        return False
    bits = Format.narrow(source.dtype).bits
    if bits not in (4, 8) or b.shape[0] * bits % 128 or not dtypes.is_integer(source.dtype):
        return False
    per_word, block = 32 // bits, ir.variable("block", b.shape[0] * bits // 128)
    member, starts = ir.variable("member", per_word), set[Expr]()
    for within in (word * per_word + member for word in range(4)):
        k = block * 4 * per_word + within
        level, *others = (ir.substitute(x, ir.variables(b.shape)[:1], [k]) for x in (*parts[:2], parts.scale))
        start, remainder = ir.divide(ir.flatten(level.args, level.value.shape), 4 * per_word)
        starts.add(start)
        if remainder is not within or any(varies_with(x, member) for x in (start, *others)):
            return False
    return len(starts) == 1


def can_read(step: Step) -> bool:
    """Whether a step's weights are still quantized. With too few bindings for their parts, they are floats."""
    return quantized(step.read(step.primitive.b, ir.variables(step.primitive.b.shape))) is not None


def _block_of(parts: Quantized, axes: tuple[Expr, ...], bits: int, block: Expr) -> list[Quantized]:
    """The weights in one block of the column `axes[1]`."""
    ks = (block * (128 // bits) + n for n in range(128 // bits))
    return [Quantized(*(ir.substitute(x, axes[:1], [k]) for x in parts if x is not None)) for k in ks]


def product(a: Tensor, b: Tensor) -> Tensor:
    return Tensor((a.shape[0], b.shape[1]), a.dtype, QuantizedGemv(a, b))


def build(step: Step, target: Target) -> Work:
    return Switch(
        [Ladder(step.primitive.a.shape[0], [1])],
        lambda rows: min(rows, MOST_ROWS),
        lambda rows: _Writer(step, rows, target.limits).launch(),
    )


def launch_fused(step: Step, norm: Step | None, gate: Step | None, limits: Limits) -> Launch:
    """A product of one row, with the norm that gives that row and the Map that combines the result's two halves."""
    return _Writer(step, 1, limits, norm, gate).launch()


class _Writer:
    def __init__(
        self, step: Step, rows: int, limits: Limits, norm: Step | None = None, gate: Step | None = None
    ) -> None:
        self.step, self.rows, self.norm, self.gate = step, rows, norm, gate
        self.depth, self.columns = map(int, step.primitive.b.shape)
        self.axes = ir.variable("k", self.depth), ir.variable("column", self.columns)
        parts = quantized(step.read(step.primitive.b, self.axes))
        assert parts is not None
        self.parts, self.stored = parts, Format.narrow(parts.level.value.source.dtype)
        self.quads = 32 // self.stored.bits  # of activations, for one block
        self.blocks = self.depth // (4 * self.quads)
        self.threads = threads = 32 if limits.is_a_cpu else largest_workgroup(limits)
        #: The threads of a team, and the columns that it takes.
        self.team, self.each = (4, 1) if limits.is_a_cpu else (min(power_of_two(self.blocks), threads), 4)
        self.teams = threads // self.team
        self.groups = -(-self.columns // (self.teams * self.each))
        self.sums = [(row, n) for row in range(rows) for n in range(self.each)]
        self.shader = Shader(gate or step, threads)

    def launch(self) -> Launch:
        shader, team, each = self.shader, self.team, self.each
        self._define_functions()
        with shader.main(self.groups):
            shader.line(f"int member = thread & {team - 1};")
            shader.line(f"int first = (group * {self.teams} + (thread >> {team.bit_length() - 1}u)) * {each};")
            if self.gate is not None:
                shader.line(f"first = (first >> 3u) * 4 + (first & 3) + ((first >> 2u) & 1) * {self.columns // 2};")
            shader.line("\n".join(f"int column{n} = min(first + {n}, {self.columns - 1});" for n in range(each)))
            shader.line("\n".join(f"float sum{row}_{n} = 0.0;" for row, n in self.sums))
            is_one_turn = self.blocks <= team
            if not is_one_turn:
                self._normalize()
            with shader.block("" if is_one_turn else f"for (int start = 0; start < {self.blocks}; start += {team})"):
                weights = self._fetch("member" if is_one_turn else "start + member")
                if is_one_turn:
                    self._normalize()  # while the weights are on their way
                with shader.block(f"if (any_block < {self.blocks})"):
                    self._multiply(weights)
            self._finish()
        return shader.launch(2 * self.step.output.size * self.depth)

    def _define_functions(self) -> None:
        shader, a = self.shader, self.step.primitive.a
        if self.norm is not None:
            return
        with shader.block("vec4 load_a(int any_row, int any_quad)"):
            row = shader.index("row", f"min(any_row, {shader.size(a.shape[0] - 1)})", a.shape[0])
            quad = shader.index("quad", f"min(any_quad, {self.depth // 4 - 1})", self.depth // 4)
            shader.line(f"return {shader.quad([self.step.read(a, (row, quad * 4 + lane)) for lane in range(4)])};")
        shader.line("")

    def _normalize(self) -> None:
        """Put the normalized row into shared memory. A vector of padding after each block avoids bank conflicts."""
        shader = self.shader

        def put(quad: Expr, code: str) -> None:
            shader.line(f"normalized[{shader.value(quad + quad // self.quads)}] = {code};")

        if self.norm is not None:
            shader.shared("normalized", "vec4", self.blocks * (self.quads + 1))
            normalize_first_row(shader, self.threads, self.norm, put)
            shader.line("barrier();")

    def _activations(self, row: int, quad: int) -> str:
        """Code for one of the vectors that meet a thread's block."""
        if self.norm is not None:
            return f"normalized[block * {self.quads + 1} + {quad}]"
        return f"load_a({row}, block * {self.quads} + {quad})"

    def _fetch(self, position: str) -> list[tuple[str, list[tuple[str, Expr]]]]:
        """For each column: the variable that holds its block, and for each word there its scale and its zero point."""
        shader, bits = self.shader, self.stored.bits
        shader.line(f"int any_block = {position};")
        code = f"min(any_block, {self.blocks - 1})"
        block = _block_of(self.parts, self.axes, bits, shader.index("block", code, self.blocks))
        fetched = []
        for n in range(self.each):

            def own(x: Expr | None, n: int = n) -> Expr:
                assert x is not None
                return ir.substitute(x, self.axes[1:], [ir.variable(f"column{n}", self.columns)])

            name = shader.let("uvec4", shader.raw([own(x.level) for x in block]))
            fetched.append((name, [(shader.value(own(x.scale)), own(x.zero)) for x in block[:: 32 // bits]]))
        return fetched

    def _multiply(self, weights: list[tuple[str, list[tuple[str, Expr]]]]) -> None:
        shader, per_word = self.shader, self.quads // 4
        shader.line("\n".join(f"float part{row}_{n} = 0.0;" for row, n in self.sums))
        for word, quad in itertools.product(range(4), range(per_word)):
            with shader.block(""):
                for row in range(self.rows):
                    shader.line(f"vec4 x{row} = {self._activations(row, word * per_word + quad)};")
                for n, (block, scales) in enumerate(weights):
                    scale, zero = scales[word]
                    shader.line(f"vec4 w{n} = {self._centred(f'{block}.{LANES[word]}', quad, zero)};")
                    is_last = quad == per_word - 1 and (word == 3 or scales[word + 1][0] != scale)
                    for row in range(self.rows):
                        shader.line("\n".join(f"part{row}_{n} += w{n}.{lane} * x{row}.{lane};" for lane in LANES))
                        if is_last:
                            shader.line(f"sum{row}_{n} += part{row}_{n} * {scale};\npart{row}_{n} = 0.0;")

    def _centred(self, word: str, quad: int, zero: Expr) -> str:
        """Code for four levels less their zero point.

        A level is left where it lies in its word, under an exponent that makes its lowest bit worth 1. That is exact,
        and most GPUs convert an integer more slowly.
        """
        shader, bits = self.shader, self.stored.bits
        bias = 0 if dtypes.integer_range(self.stored.dtype)[0] == 0 else 1 << bits - 1
        if bias:
            word = f"({word} ^ {sum(bias << n for n in range(0, 32, bits))}u)"
        starts = [(4 * quad + lane) * bits for lane in range(4)]
        fields = ", ".join(word if start < 16 else f"{word} >> 16u" for start in starts)
        masks = ", ".join(f"{(1 << bits) - 1 << start % 16}u" for start in starts)
        exponents = ", ".join(f"{127 + _MANTISSA - start % 16 << _MANTISSA}u" for start in starts)
        is_whole = (zero.op == "cast" and zero.args[0].dtype.itemsize == 1) or (
            zero.op == "const" and zero.value in range(-256, 256)
        )
        taken = bias + (float(zero.value) if zero.op == "const" and is_whole else 0)
        offsets = f"vec4({', '.join(repr(2.0 ** (_MANTISSA - start % 16) + taken) for start in starts)})"
        levels = f"uintBitsToFloat((uvec4({fields}) & uvec4({masks})) | uvec4({exponents}))"
        if is_whole:
            return f"{levels} - " + (offsets if zero.op == "const" else f"({offsets} + vec4({shader.value(zero)}))")
        fields = ", ".join(f"{word} >> {start}u" for start in starts)
        return f"vec4(uvec4({fields}) & uvec4({(1 << bits) - 1}u)) - vec4({shader.value(zero + float(bias))})"

    def _finish(self) -> None:
        """Add up each team's sums through shared memory, in two rounds. A thread then stores four results."""
        shader, team, each, threads = self.shader, self.team, self.each, self.threads
        results, parts = self.teams * each, max(team // each, 1)
        taken = 4 if self.gate is None else 8
        quads, count, all_quads = results // taken, self.step.output.shape[0], -(-self.columns // taken)
        shader.shared("sums", "float", results * (team + 1))
        shader.shared("partial", "float", results * parts)
        for row in range(self.rows):
            for n in range(each):
                shader.line(f"sums[(thread / {team} * {each} + {n}) * {team + 1} + member] = sum{row}_{n};")
            shader.line("barrier();")
            with shader.block(""):
                for result, part in places_in_tile(results, parts, threads):
                    at = shader.value(result * (team + 1) + part)
                    terms = [f"sums[{at} + {n}]" for n in range(0, team, parts)]
                    shader.line(f"partial[{shader.value(result * parts + part)}] = {_pairwise(terms)};")
            shader.line("barrier();")
            with shader.block(
                f"if (thread < {quads} && group * {quads} + thread < {all_quads} && {row} < {shader.size(count)})"
            ):
                own = shader.index("row", str(row), count)
                quad = shader.index("quad", f"group * {quads} + thread", all_quads)
                terms = [f"partial[thread * {taken * parts} + {n}]" for n in range(taken * parts)]
                names = (shader.let("float", _pairwise(terms[n : n + parts])) for n in range(0, taken * parts, parts))
                totals = [ir.placeholder(name, dtypes.FLOAT32) for name in names]
                if self.gate is None:
                    shader.store_quad([(own, quad * 4 + lane) for lane in range(4)], totals)
                else:
                    self._store_gated(self.gate, quad, totals)

    def _store_gated(self, gate: Step, quad: Expr, totals: list[Expr]) -> None:
        product, source, zero = self.step, gate.primitive, ir.as_index(0)
        indices = [(*[zero] * (gate.output.ndim - 1), quad * 4 + lane) for lane in range(4)]

        def gated(index: tuple[Expr, ...], first: Expr, second: Expr) -> Expr:
            halves = {index[-1]: first, index[-1] + self.columns // 2: second}

            def computed(node: Expr, _: object) -> Expr | None:
                if node.value is not product.output:
                    return None
                column = ir.flatten(node.args, product.output.shape)
                return product.result((zero, column), halves[column])

            return ir.transform(ir.substitute(source.body, source.axes, index), computed)

        self.shader.store_quad(indices, list(map(gated, indices, totals[:4], totals[4:])))


def _pairwise(terms: list[str]) -> str:
    half = len(terms) // 2
    return f"({_pairwise(terms[:half])} + {_pairwise(terms[half:])})" if half else terms[0]
