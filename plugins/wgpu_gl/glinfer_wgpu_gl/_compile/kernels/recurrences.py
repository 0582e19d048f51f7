"""The kernel of LSTM, GRU and RNN. A workgroup keeps one sequence's state in shared memory, and runs many steps."""

from contextlib import AbstractContextManager

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Expr
from glinfer_wgpu_gl._compile.kernels.workgroup import largest_workgroup
from glinfer_wgpu_gl._compile.shader import LANES, Launch, Shader
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Limits, Target

#: A workgroup reads all its direction's weights at each step. With more, or with many sequences, GEMMs are faster.
_MOST_WEIGHTS, _MOST_IN_ALL_SEQUENCES = 1 << 19, 1 << 26
#: What one workgroup may read in a dispatch: some tens of milliseconds on a slow GPU.
_READS = 1 << 28
_UNROLLED, _FEWEST_THREADS = 8, 128


def most_steps(weights: int, sequences: int, limits: Limits) -> int:
    if not 0 < weights <= _MOST_WEIGHTS or weights * sequences > _MOST_IN_ALL_SEQUENCES:
        return 0
    iterations = weights // (4 * _UNROLLED * _FEWEST_THREADS) + 64  # of a thread's loops, in one step
    return min(_READS // max(weights, 1 << 15), 4 * MAX_ITERATIONS // iterations if limits.is_a_cpu else _READS)


def build(step: Step, target: Target) -> Launch:
    return _Writer(step, target.limits).launch()


class _Writer:
    def __init__(self, step: Step, limits: Limits) -> None:
        self.step, self.source = step, step.primitive
        assert isinstance(self.source, T.Recurrence)
        rows, self.directions, self.batch, hidden = step.output.shape
        self.steps, self.hidden, self.width = rows - 1, int(hidden), int(self.source.matrix.shape[-1])
        self.threads = 32 if limits.is_a_cpu and self.width <= 128 else largest_workgroup(limits)
        self.shader = Shader(step, self.threads)
        self.d, self.b = ir.variable("d", self.directions), ir.variable("b", self.batch)
        #: Teams that share the depth of a product, where it has fewer vectors of columns than there are threads.
        self.slices = max(min(self.threads // -(-self.width // 4), self.hidden // _UNROLLED), 1)
        self.pitch = self.width + 4

    def launch(self) -> Launch:
        shader, source, hidden = self.shader, self.source, self.hidden
        for name in ("hs", "cs", "seconds"):
            shader.shared(name, "float", hidden)
        shader.shared("gates", "float", self.slices * self.pitch)
        grid = self.directions, self.batch
        with shader.main(ir.product(grid)):
            for name, index in zip("db", ir.unflatten(ir.variable("group", ir.product(grid)), grid), strict=True):
                shader.line(f"int {name} = {shader.value(index)};")
            with self._each_unit():
                for name, part in (("hs", 0), ("cs", source.state.shape[0] - 1)):
                    shader.line(f"{name}[j] = {shader.value(self.step.read(source.state, (part, *self._unit())))};")
            with shader.block(f"for (int step_number = 0; step_number < {shader.size(self.steps)}; step_number++)"):
                self._advance()
            with self._each_unit():
                shader.line("float c = cs[j];")
                shader.store((ir.as_index(self.steps), *self._unit()), ir.placeholder("c", dtypes.FLOAT32))
        return shader.launch(2 * self.steps * ir.product(grid) * hidden * self.width)

    def _each_unit(self) -> AbstractContextManager[object]:
        return self.shader.block(f"for (int j = thread; j < {self.hidden}; j += {self.threads})")

    def _unit(self) -> tuple[Expr, ...]:
        return self.d, self.b, ir.variable("j", self.hidden)

    def _advance(self) -> None:
        shader, source, gates = self.shader, self.source, self.width // self.hidden
        self._multiply("hs", 0, source.first_gates)
        if source.second is not None:
            with self._each_unit():
                self._declare_values(source.first_gates)
                shader.line(f"seconds[j] = {self._printed(source.second)};")
            self._multiply("seconds", source.first_gates, gates)
        with self._each_unit():
            self._declare_values(gates)
            shader.line(f"float next_h = {self._printed(source.next_h)};")
            shader.line(f"cs[j] = {self._printed(source.next_c)};\nhs[j] = next_h;")
            now = ir.variable("step_number", self.steps)
            shader.store((now, *self._unit()), ir.placeholder("next_h", dtypes.FLOAT32))

    def _declare_values(self, gates: int) -> None:
        self.shader.line("float h = hs[j];\nfloat c = cs[j];")
        for gate in range(gates):
            parts = (f"gates[j + {n * self.pitch + gate * self.hidden}]" for n in range(self.slices))
            self.shader.line(f"float gate{gate} = {' + '.join(parts)};")

    def _printed(self, body: Expr) -> str:
        fused = ir.transform(body, lambda node, index: self.step.read(node.value, index) if node.op == "load" else None)
        return self.shader.value(fused)

    def _multiply(self, vector: str, first_gate: int, end_gate: int) -> None:
        """Fill some of `gates` with the product of a vector in shared memory, between two barriers."""
        shader, hidden, first = self.shader, self.hidden, first_gate * self.hidden
        quads, turns = -(-(end_gate - first_gate) * hidden // 4), -(-hidden // (_UNROLLED * self.slices))
        shader.line("barrier();")
        with shader.block(f"for (int job = thread; job < {quads * self.slices}; job += {self.threads})"):
            part, quad = ir.unflatten(ir.variable("job", quads * self.slices), (self.slices, quads))
            shader.line("vec4 total = vec4(0.0);")
            with shader.block(f"for (int turn = 0; turn < {turns}; turn++)"):
                for n in range(min(_UNROLLED, hidden)):
                    k = (part * turns + ir.variable("turn", turns)) * _UNROLLED + n
                    row = [
                        self.step.read(self.source.matrix, (self.d, k, first + quad * 4 + lane)) for lane in range(4)
                    ]
                    with shader.only_if(k < hidden):
                        shader.line(f"total += {vector}[{shader.value(k)}] * {shader.quad(row)};")
            at = shader.value(part * self.pitch + first + quad * 4)
            shader.line("\n".join(f"gates[{at} + {n}] = total.{lane};" for n, lane in enumerate(LANES)))
        shader.line("barrier();")
