"""Map and Reduce over tensors that lie in more textures than one draw can read.

Each load sees a window of its tensor's textures. A pass binds one window for each load, and computes the elements or
terms whose loads all fall in them. Windows that the indices cannot reach are left out, so most work takes one pass.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from glinfer import ir
from glinfer.backend import Step
from glinfer.errors import UnsupportedError
from glinfer.ir import Expr, Primitive, Reduce, Tensor
from glinfer_webgl_compat._compile.builder import ProgramBuilder
from glinfer_webgl_compat._compile.shader import Placed, Shader
from glinfer_webgl_compat._compile.storage import Storage

_MAX_DRAWS = 1 << 16


@dataclass(frozen=True)
class _Window:
    """What one load reads in place of its tensor. Its textures are slots, which each pass fills."""

    load: Expr
    whole: Placed
    tensor: Tensor
    slots: tuple[int, ...]

    @property
    def page(self) -> int:
        """The elements in one texture."""
        return self.whole.storage.width**2 * self.whole.storage.lanes

    def starts(self, axes: Sequence[Expr], index: Sequence[Expr]) -> range:
        """The first textures of the windows that the load may reach from some elements."""
        offset = ir.substitute(ir.flatten(self.load.args, self.load.value.shape), axes, index)
        low, high = (min(max(int(n // self.page), 0), len(self.whole.textures) - 1) for n in (offset.low, offset.high))
        return range(low, high + 1, len(self.slots))

    def bound(self, start: int) -> Iterator[tuple[int, int]]:
        """Each slot, and its texture."""
        last = len(self.whole.textures) - 1
        return ((slot, self.whole.textures[min(start + n, last)]) for n, slot in enumerate(self.slots))


def needs_pages(builder: ProgramBuilder, inputs: Iterable[Tensor]) -> bool:
    return sum(len(builder.memory[x].textures) for x in inputs) > builder.capabilities.samplers


class PagedStep:
    """Fills `tensor` with `body`, which is in terms of `axes`, or with its reduction."""

    def __init__(
        self,
        builder: ProgramBuilder,
        step: Step | None,
        tensor: Tensor,
        axes: Sequence[Expr],
        body: Expr,
        reduce: Reduce | None = None,
    ) -> None:
        self._builder, self._step, self._axes, self._body, self._reduce = builder, step, axes, body, reduce
        self._storage = builder.policy.of_single(tensor)
        self._slots = itertools.count(-1, -1)
        self._so_far, (self._so_far_slot,) = self._stand_in(self._storage, 1)
        self._windows = self._choose_windows()

    def emit(self) -> None:
        builder, storage = self._builder, self._storage
        passes = [self._passes(part) for part in range(len(storage.parts))]
        if sum(math.prod(map(len, starts)) for starts in passes) > _MAX_DRAWS:
            raise UnsupportedError(
                f"{', '.join(storage.tensor.origin)} would take over {_MAX_DRAWS} draws, with "
                f"{builder.capabilities.samplers} samplers and textures of {builder.capabilities.max_texture_size}"
            )
        shaders = [self._shader(None)]
        flags: Sequence[int] = ()
        if shaders[0].may_be_inexact:
            shaders.append(self._shader(len(builder.draws) + 1))
            flags = builder.overflow_flag(builder.policy.of_overflow_flag(storage.tensor)).textures
        cost = (len(ir.loads(self._body)) + 1) * (ir.product(self._reduce.extents) if self._reduce else 1)
        title = f"{'Reduce' if self._reduce else 'Map'} in passes to {storage.encoding}"
        draws = [builder.draft(self._step, shader, title, storage.width, cost) for shader in shaders]
        textures = []
        for part, rows in enumerate(storage.parts):
            target, (used,) = builder.scratch(storage.format, storage.width, rows), ir.formulas([rows])
            for number, starts in enumerate(itertools.product(*passes[part])):
                bound = {self._so_far_slot: target}
                for window, start in zip(self._windows, starts, strict=True):
                    bound.update(window.bound(start))
                if self._reduce:
                    target = builder.scratch(storage.format, storage.width, rows)
                uniforms = ir.formulas([part * storage.width, number, *starts])
                for draw, written in zip(draws, (target, *flags[part : part + 1]), strict=True):
                    samplers = tuple(bound.get(texture, texture) for texture in draw.samplers)
                    sizes = uniforms + draw.sizes[len(uniforms) :]
                    builder.draws.append(replace(draw, samplers=samplers, targets=(written,), rows=used, sizes=sizes))
            textures.append(target)
        builder.memory[storage.tensor] = Placed(storage, tuple(textures))

    def _stand_in(self, storage: Storage, pages: int) -> tuple[Tensor, tuple[int, ...]]:
        """A flat tensor that lies in slots as `storage` does in its textures."""
        side = self._builder.capabilities.max_texture_size
        tensor = Tensor((pages * side * storage.width * storage.lanes,), storage.tensor.dtype, Primitive())
        slots = tuple(itertools.islice(self._slots, pages))
        like = replace(storage, tensor=tensor, flat=True, height=pages * side, parts=(side,) * pages)
        self._builder.memory[tensor] = Placed(like, slots)
        return tensor, slots

    def _choose_windows(self) -> list[_Window]:
        """A tensor is bound whole if that takes no more samplers than one for each of its loads."""
        memory, loads = self._builder.memory, ir.loads(self._body)
        counts = Counter(load.value for load in loads)
        whole = {x for x, count in counts.items() if len(memory[x].textures) <= count}
        paged = [load for load in loads if load.value not in whole]
        spare = self._builder.capabilities.samplers - sum(len(memory[x].textures) for x in whole) - bool(self._reduce)
        windows = []
        for load in paged:
            placed = memory[load.value]
            pages = min(max(spare // len(paged), 1), len(placed.textures))
            windows.append(_Window(load, placed, *self._stand_in(placed.storage, pages)))
        return windows

    def _passes(self, part: int) -> list[range]:
        storage = self._storage
        first = part * storage.width**2
        count = storage.tensor.size - first if part == len(storage.parts) - 1 else storage.width**2
        index = ir.unflatten(ir.variable("texel", count) + first, storage.tensor.shape)
        return [window.starts(self._axes, index) for window in self._windows]

    def _shader(self, flag: int | None) -> Shader:
        storage, shader = self._storage, self._builder.shader(flag)
        first_row, number = shader.uniform(0), shader.uniform(0)
        body, inside = self._windowed([ir.variable(shader.uniform(0), len(w.whole.textures)) for w in self._windows])
        with shader.block("void main()"):
            shader.declare_position()
            if self._reduce:
                shader.line(f"int here = y * {storage.width} + x;")
            shader.line(f"y += {first_row};")
            (index,) = storage.elements(shader.texel_index(storage))
            if self._reduce is None:
                shader.line(f"if (!{shader.value(ir.substitute(inside, self._axes, index))}) discard;")
                shader.store(storage, [ir.substitute(body, self._axes, index)])
                return shader
            counters = [(f"r{axis}", n) for axis, n in enumerate(self._reduce.extents)]
            old, new = (*self._axes, *self._reduce.inner), (*index, *(ir.variable(*counter) for counter in counters))
            op, total = self._reduce.op, ir.placeholder("total", body.dtype)
            so_far = shader.value(self._so_far[ir.variable("here", self._so_far.size)])
            start = shader.select(f"{number} > 0", so_far, shader.value(ir.identity_of(op, body.dtype)))
            shader.line(f"{shader.type_name(body.dtype)} total = {start};")
            with shader.loops(counters, []), shader.block(f"if ({shader.value(ir.substitute(inside, old, new))})"):
                shader.line(f"total = {shader.value(ir.apply(op, total, ir.substitute(body, old, new)))};")
            shader.store(storage, [total])
        return shader

    def _windowed(self, starts: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The body as it reads the windows, and whether all its loads fall in them."""
        windows = {window.load: (window, start) for window, start in zip(self._windows, starts, strict=True)}
        inside = ir.as_expr(True)

        def moved(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
            nonlocal inside
            if node not in windows:
                return None
            window, start = windows[node]
            offset = ir.apply("min", ir.apply("max", ir.flatten(index, node.value.shape), 0), node.value.size - 1)
            offset = offset - start * window.page
            inside = inside & (offset >= 0) & (offset < window.tensor.size)
            return window.tensor[offset]

        return ir.transform(self._body, moved), inside
