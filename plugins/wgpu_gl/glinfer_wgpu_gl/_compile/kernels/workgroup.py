"""Sharing work among the threads of a workgroup, and combining their values."""

from collections.abc import Callable, Sequence

from glinfer import ir
from glinfer.ir import Expr, Size
from glinfer_wgpu_gl._compile.shader import Shader
from glinfer_wgpu_gl._target import Limits

_RADIX = 8


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_up_to(size: Size, most: int) -> Size:
    """The least power of two that is at least a size, which may be symbolic, or else `most`, which is one too."""
    return ir.opaque(1 + sum(ir.at_most((1 << n) + 1, size) * (1 << n) for n in range(most.bit_length() - 1)))


def largest_workgroup(limits: Limits) -> int:
    """The threads in a workgroup that reduces across them: a power of two, and at most 256."""
    return min(256, 1 << (limits.invocations.bit_length() - 1))


def places_in_tile(height: int, width: int, threads: int, name: str = "thread") -> list[tuple[Expr, ...]]:
    """The row and column of each vector that a thread copies into a tile. Spare threads copy one a second time."""
    thread, count = ir.variable(name, threads), height * width
    return [ir.unflatten((thread + n) % count, (height, width)) for n in range(0, count, threads)]


def is_contiguous(element: Expr, axis: Expr) -> bool:
    """Whether a step along an axis moves an element's largest load to its neighbour, or within one packed word."""
    load = max(ir.loads(element), key=lambda load: ir.hint(load.value.size), default=None)
    terms = [] if load is None else ir.terms_of(ir.flatten(load.args, load.value.shape))
    return any(ir.same_size(factor, 1) and axis.args[0] in set(ir.walk(term)) for term, factor in terms)


class SharedArray:
    """An array of scalars in workgroup memory.

    A bool is held as a uint, since an array of bools gives wrong results through wgpu on NVIDIA's driver.
    """

    def __init__(self, shader: Shader, name: str, kind: str, count: int) -> None:
        self._shader, self._name, self._is_bool = shader, name, kind == "bool"
        shader.shared(name, "uint" if self._is_bool else kind, count)

    def load(self, index: str) -> str:
        return f"({self._name}[{index}] != 0u)" if self._is_bool else f"{self._name}[{index}]"

    def store(self, index: str, value: str) -> None:
        self._shader.line(f"{self._name}[{index}] = {f'uint({value})' if self._is_bool else value};")


def combine_across(
    shader: Shader,
    names: Sequence[str],
    kind: str,
    combine: Callable[[str, str], str],
    team: Size,
    stride: Size,
    threads: int,
) -> None:
    """Print an all-reduce of some variables through shared memory, so that each thread of a team has the result.

    A team is `team` threads, `stride` apart. Each round merges eight, which takes fewer barriers than halving.
    """
    array = SharedArray(shader, f"exchange_{kind}", kind, threads * len(names))

    def publish() -> None:
        for n, name in enumerate(names):
            array.store(f"{n * threads} + thread", name)
        shader.line("barrier();")

    if not (isinstance(team, int) and isinstance(stride, int)):
        with shader.block(f"for (int span = 1; span < {shader.size(team)}; span *= {_RADIX})"):
            publish()
            shader.line(f"int radix = min({shader.size(team)} / span, {_RADIX});")
            shader.line(f"int apart = {shader.size(stride)} * span;\nint leader = thread & ~(apart * (radix - 1));")
            shader.line("\n".join(f"{name} = {array.load(f'{n * threads} + leader')};" for n, name in enumerate(names)))
            with shader.block("for (int other = 1; other < radix; other++)"):
                for n, name in enumerate(names):
                    shader.line(f"{name} = {combine(name, array.load(f'{n * threads} + other * apart + leader'))};")
            shader.line("barrier();")
        return
    while team > 1:
        radix = min(team, _RADIX)
        with shader.block(""):
            publish()
            shader.line(f"int leader = thread & {~(stride * (radix - 1))};")
            for n, name in enumerate(names):
                shader.line(f"{name} = {array.load(f'{n * threads} + leader')};")
                for member in range(1, radix):
                    shader.line(f"{name} = {combine(name, array.load(f'{n * threads + member * stride} + leader'))};")
            shader.line("barrier();")
        team, stride = team // radix, stride * radix
