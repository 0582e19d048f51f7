"""The Softmax and Norm kernels: a team of threads reads a row once, and keeps it in registers."""

from collections.abc import Callable, Sequence

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Expr, Tensor
from glinfer_wgpu_gl._compile.kernels import long_norms
from glinfer_wgpu_gl._compile.kernels.workgroup import combine_across, largest_workgroup, power_of_two
from glinfer_wgpu_gl._compile.shader import Launch, Shader, lanes_of
from glinfer_wgpu_gl._compile.variants import Ladder, Rewritten, Switch, Work, powers
from glinfer_wgpu_gl._target import Target

_MAX_QUADS = 8  # for each thread


def fits(tensor: Tensor, target: Target) -> bool:
    """Whether one workgroup can hold a whole row in registers, at any of its sizes."""
    return ir.lower_bound(tensor.shape[-1]) <= _longest(target)


def in_passes(tensor: Tensor) -> Tensor:
    """A Softmax or a Norm whose rows do not fit."""
    return long_norms.rewrite(tensor) if isinstance(tensor.source, T.Norm) else tensor.source.expand()


def _longest(target: Target) -> int:
    return 4 * largest_workgroup(target.limits) * _MAX_QUADS


def _by_size(step: Step, target: Target, padding: float, scale: "Callable[[_Rows], str]") -> Work:
    """A variant for each size of team, and the plain expansion for rows that are too long."""
    *outer, length = step.output.shape
    threads, plenty = largest_workgroup(target.limits), 8 * target.limits.cores

    def choose(rows: int, longest: int) -> tuple[int, int] | None:
        quads = -(-longest // 4)
        team = min(power_of_two(-(-quads // (4 if rows >= plenty else 1))), threads)
        return (team, -(-quads // team)) if longest <= _longest(target) else None

    def work(choice: tuple[int, int] | None) -> Work:
        return Rewritten(in_passes) if choice is None else _Rows(step, *choice).launch(padding, scale)

    lengths = [128] if target.limits.is_a_cpu else powers(4, 32, 2048)
    counts = [] if target.limits.is_a_cpu else [plenty - 1]
    return Switch([Ladder(ir.product(outer), counts), Ladder(length, [*lengths, _longest(target)])], choose, work)


class _Rows:
    """Loads and stores rows for Softmax and Norm. Each thread keeps the vectors `held`, padded past the row's end."""

    def __init__(self, step: Step, team: int, held: int, shader: Shader | None = None) -> None:
        self.step, self.length = step, step.output.shape[-1]
        self.count = ir.product(step.output.shape[:-1])
        self.quads = ir.ceil_div(self.length, 4)
        self.team, self.threads = team, team if shader else max(team, 64)
        self.held = [f"held{n}" for n in range(held)]
        self.shader = shader or Shader(step, self.threads)

    def launch(self, padding: float, work: "Callable[[_Rows], str]") -> Launch:
        """Print the shader. `work` prints the code between the loads and the stores, and returns a row's scale."""
        shader, teams = self.shader, self.threads // self.team
        with shader.main(ir.ceil_div(self.count, teams)):
            shader.line(f"int any_row = group * {teams} + (thread >> {self.team.bit_length() - 1}u);")
            row = shader.index("row", f"min(any_row, {shader.size(self.count - 1)})", self.count)
            outer = ir.unflatten(row, self.step.output.shape[:-1])
            self.load(outer, padding)
            shader.line(f"float scale = {work(self)};")
            with shader.block(f"if (any_row < {shader.size(self.count)})"):
                self.each(lambda name, at: shader.store_quad([(*outer, i) for i in at], _scaled(name)))
        return shader.launch(8 * self.step.output.size)

    def load(self, outer: Sequence[Expr], padding: float) -> None:
        self.shader.index("member", f"thread & {self.team - 1}", self.team)
        for name in self.held:
            self.shader.line(f"vec4 {name} = vec4({self.shader.literal(padding, dtypes.FLOAT32)});")
        self.update(lambda name, at: [self.step.read(self.step.primitive.x, (*outer, i)) for i in at], padding)

    def update(self, values: Callable[[str, list[Expr]], list[Expr]], padding: float) -> None:
        def assign(name: str, at: list[Expr]) -> None:
            padded = [ir.apply("where", i < self.length, x, padding) for i, x in zip(at, values(name, at), strict=True)]
            self.shader.line(f"{name} = {self.shader.quad(padded)};")

        self.each(assign)

    def across(self, name: str, vectors: list[str], combine: Callable[[str, str], str]) -> None:
        """Declare a float that combines some vectors' elements over the whole row."""
        shader = self.shader
        shader.line(f"vec4 {name}s = {vectors[0]};")
        for vector in vectors[1:]:
            shader.line(f"{name}s = {combine(f'{name}s', vector)};")
        shader.line(
            f"float {name} = {combine(combine(f'{name}s.x', f'{name}s.y'), combine(f'{name}s.z', f'{name}s.w'))};"
        )
        combine_across(shader, [name], "float", combine, self.team, 1, self.threads)

    def each(self, action: Callable[[str, list[Expr]], None]) -> None:
        shader = self.shader
        for n, name in enumerate(self.held):
            with shader.block(f"if (member + {n * self.team} < {shader.size(self.quads)})"):
                quad = shader.index("quad", f"member + {n * self.team}", self.quads)
                action(name, [quad * 4 + lane for lane in range(4)])


def _scaled(name: str) -> list[Expr]:
    return [lane * ir.placeholder("scale", dtypes.FLOAT32) for lane in lanes_of(name, dtypes.FLOAT32)]


def _sum(a: str, b: str) -> str:
    return f"({a} + {b})"


def build_softmax(step: Step, target: Target) -> Work:
    return _by_size(step, target, float("-inf"), _softmax)


def build_norm(step: Step, target: Target) -> Work:
    return _by_size(step, target, 0.0, _norm)


def normalize_first_row(shader: Shader, threads: int, step: Step, put: Callable[[Expr, str], None]) -> None:
    """Print a Norm of one row into another kernel. `put` is given the position and the code of each result vector."""
    rows = _Rows(step, threads, -(-int(step.output.shape[-1]) // (4 * threads)), shader)
    outer = [ir.as_index(0)] * (step.output.ndim - 1)

    def finish(name: str, at: list[Expr]) -> None:
        put(at[0] // 4, shader.quad([step.result((*outer, i), x) for i, x in zip(at, _scaled(name), strict=True)]))

    with shader.block(""):
        rows.load(outer, 0.0)
        shader.line(f"float scale = {_norm(rows)};")
        rows.each(finish)


def _softmax(rows: _Rows) -> str:
    rows.across("peak", rows.held, lambda a, b: f"max({a}, {b})")
    for name in rows.held:
        rows.shader.line(f"{name} = exp({name} - vec4(peak));")
    rows.across("total", rows.held, _sum)
    return "1.0 / total"


def _norm(rows: _Rows) -> str:
    shader, source = rows.shader, rows.step.primitive
    length = f"float({shader.size(rows.length)})"
    if source.centered:
        rows.across("total", rows.held, _sum)
        shader.line(f"float mean = div_float(total, {length});")
        mean = ir.placeholder("mean", dtypes.FLOAT32)
        rows.update(lambda name, _: [lane - mean for lane in lanes_of(name, dtypes.FLOAT32)], 0.0)
    rows.across("square", [f"{name} * {name}" for name in rows.held], _sum)
    return f"inversesqrt(square / {length} + {shader.literal(source.epsilon, dtypes.FLOAT32)})"
