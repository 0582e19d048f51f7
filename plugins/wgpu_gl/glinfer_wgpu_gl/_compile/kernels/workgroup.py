"""Sharing work among the threads of a workgroup, and combining their values."""

from collections.abc import Callable, Sequence

from glinfer import ir
from glinfer.ir import Expr
from glinfer_wgpu_gl._compile.shader import Shader
from glinfer_wgpu_gl._target import Limits

_RADIX = 8


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def largest_workgroup(limits: Limits) -> int:
    """The threads in a workgroup that reduces across them: a power of two, and at most 256."""
    return min(256, 1 << (limits.invocations.bit_length() - 1))


def places_in_tile(height: int, width: int, threads: int) -> list[tuple[Expr, ...]]:
    """The row and column of each vector that a thread copies into a tile. Spare threads copy one a second time."""
    thread, count = ir.variable("thread", threads), height * width
    return [ir.unflatten((thread + n) % count, (height, width)) for n in range(0, count, threads)]


def combine_across(
    shader: Shader,
    names: Sequence[str],
    kind: str,
    combine: Callable[[str, str], str],
    team: int,
    stride: int,
    threads: int,
) -> None:
    """Print an all-reduce of some variables through shared memory, so that each thread of a team has the result.

    A team is `team` threads, `stride` apart. Each round merges eight, which takes fewer barriers than halving.
    """
    array = f"exchange_{kind}"
    shader.shared(array, kind, threads * len(names))
    while team > 1:
        radix = min(team, _RADIX)
        with shader.block(""):
            for n, name in enumerate(names):
                shader.line(f"{array}[{n * threads} + thread] = {name};")
            shader.line("barrier();")
            shader.line(f"int leader = thread & {~(stride * (radix - 1))};")
            for n, name in enumerate(names):
                shader.line(f"{name} = {array}[{n * threads} + leader];")
                for member in range(1, radix):
                    shader.line(f"{name} = {combine(name, f'{array}[{n * threads + member * stride} + leader]')};")
            shader.line("barrier();")
        team, stride = team // radix, stride * radix
