"""The Scan kernel (prefix sums). A long row takes three steps: its tiles' totals, their scan, and each tile's scan."""

from collections.abc import Sequence
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Expr, Primitive, ReduceOp, Tensor
from glinfer_wgpu_gl._compile.kernels.workgroup import SharedArray, largest_workgroup, power_of_two
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._target import Target

#: The consecutive elements that one thread takes of a tile.
_ITEMS = 8
#: A row of up to this many tiles is scanned in one step.
_SERIAL_TILES = 16
#: With tiles of this team, the totals of the longest row are still few enough for one workgroup's loop.
_LEAST_TEAM = 32


@dataclass(frozen=True, eq=False)
class TiledScan(Primitive):
    """A Scan by `team` threads. A team walks a whole row, or takes one tile if the tiles' running totals are given."""

    reads_once = True
    op: ReduceOp
    x: Tensor
    totals: Tensor | None
    team: int


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    scan = tensor.source
    assert isinstance(scan, T.Scan)
    op, x, length, widest = scan.op, scan.x, tensor.shape[-1], largest_workgroup(target.limits)
    team = min(power_of_two(-(-ir.hint(length) // _ITEMS)), widest)
    if ir.upper_bound(length) <= _SERIAL_TILES * team * _ITEMS:
        return Tensor(x.shape, x.dtype, TiledScan(op, x, None, team))
    team = max(team, _LEAST_TEAM)
    tile, wide = team * _ITEMS, dtypes.compute_type(x.dtype)

    def term(i: Sequence[Expr], inner: Sequence[Expr]) -> Expr:
        return T.load_or(x, (*i[:-1], i[-1] * tile + inner[0]), ir.identity_of(op, wide))

    each = T.reduce(op, (*x.shape[:-1], ir.ceil_div(length, tile)), [tile], term)
    totals = Tensor(each.shape, wide, TiledScan(op, each, None, widest if ir.hint(each.shape[-1]) > 256 else team))
    return Tensor(x.shape, x.dtype, TiledScan(op, x, totals, team))


def build(step: Step, target: Target) -> Launch:
    scan: TiledScan = step.primitive
    *outer_shape, length = step.output.shape
    dtype, team = dtypes.compute_type(scan.x.dtype), scan.team
    tiles, threads = ir.ceil_div(length, team * _ITEMS), max(team, 64)
    grid = (*outer_shape, 1 if scan.totals is None else tiles)
    jobs, identity = ir.product(grid), ir.identity_of(scan.op, dtype)
    shader = Shader(step, threads)
    kind = shader.type_name(dtype)
    running = SharedArray(shader, "running", kind, threads)

    def combine(a: str, b: str) -> str:
        return shader.operation(scan.op, dtype, [a, b])

    def scan_tile(outer: Sequence[Expr], tile: Expr) -> None:
        places = [(tile * team + ir.variable("member", team)) * _ITEMS + n for n in range(_ITEMS)]
        for n, place in enumerate(places):
            value = shader.value(T.where(place < length, step.read(scan.x, (*outer, place)), identity))
            shader.line(f"{kind} item{n} = {combine(f'item{n - 1}', value) if n else value};")
        shader.line(f"{kind} total = item{_ITEMS - 1};")
        running.store("thread", "total")
        for distance in (1 << n for n in range(team.bit_length() - 1)):
            shader.line("barrier();")
            with shader.block(f"if (member >= {distance})"):
                shader.line(f"total = {combine(running.load(f'thread - {distance}'), 'total')};")
            shader.line("barrier();")
            running.store("thread", "total")
        shader.line("barrier();")
        shader.line(f"{kind} before = carry;")
        with shader.block("if (member > 0)"):
            shader.line(f"before = {combine('carry', running.load('thread - 1'))};")
        shader.line(f"carry = {combine('carry', running.load(f'thread | {team - 1}'))};")
        shader.line("barrier();")
        with shader.block(f"if (any_job < {shader.size(jobs)})"):
            for n, place in enumerate(places):
                with shader.only_if(place < length):
                    shader.line(f"item{n} = {combine('before', f'item{n}')};")
                    shader.store((*outer, place), ir.placeholder(f"item{n}", dtype))

    with shader.main(ir.ceil_div(jobs, threads // team)):
        shader.line(f"int any_job = group * {threads // team} + (thread >> {team.bit_length() - 1}u);")
        *outer, tile = ir.unflatten(shader.index("job", f"min(any_job, {shader.size(jobs - 1)})", jobs), grid)
        shader.line(f"int member = thread & {team - 1};")
        if scan.totals is None:
            shader.line(f"{kind} carry = {shader.value(identity)};")
            with shader.block(f"for (int tile = 0; tile < {shader.size(tiles)}; tile++)"):
                scan_tile(outer, ir.variable("tile", tiles))
        else:
            carry = T.where(tile > 0, step.read(scan.totals, (*outer, tile - 1)), identity)
            shader.line(f"{kind} carry = {shader.value(carry)};")
            scan_tile(outer, tile)
    return shader.launch(4 * step.output.size)
