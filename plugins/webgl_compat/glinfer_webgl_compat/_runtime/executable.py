"""A Program, loaded. A run uploads the inputs, makes the draws, and reads the outputs."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from glinfer.backend import DeviceTensor, ProgramExecutable
from glinfer.codegen import comment_text
from glinfer.dtypes import Array
from glinfer.errors import BackendError, UnsupportedError
from glinfer.program import Formula, evaluator
from glinfer_webgl_compat._program import EXACT_IN_FLOAT, VERSION, Draw, Program, Transfer
from glinfer_webgl_compat._runtime import gl as GL
from glinfer_webgl_compat._runtime.contexts import Context
from glinfer_webgl_compat._runtime.driver import GLProgram, GLTexture
from glinfer_webgl_compat._runtime.memory import Memory
from glinfer_webgl_compat._runtime.tensors import TextureTensor
from glinfer_webgl_compat._texels import elements_of, texels_of

#: The most fetches in one submission: a fraction of a second on a slow GPU, and so within a desktop's watchdog.
FETCHES_PER_FLUSH = 1 << 27
_INEXACT = f"WebGL 1 holds integers exactly only up to {EXACT_IN_FLOAT:,}, so use the backend webgl2 or gl33"


class FragmentExecutable(ProgramExecutable):
    """Weights and shaders are loaded at once, and scratch textures when a run needs them.

    Any thread may make one. It holds the context's thread for one shader or weight at a time.
    """

    def __init__(self, program: Program, context: Context, memory: Memory, keep_textures: bool) -> None:
        if program.version != VERSION:
            raise BackendError(f"the program is of version {program.version}, and this runtime reads version {VERSION}")
        self.program, self._context, self._memory, self._keep_textures = program, context, memory, keep_textures
        self._driver = context.driver
        self._shaders: list[GLProgram] = []
        self._textures: dict[int, GLTexture] = {}
        self._framebuffers: dict[tuple[int, ...], int] = {}
        self._labels = list(map(program.label, program.draws))
        self._purposes = {
            texture: label
            for draw, label in zip(reversed(program.draws), reversed(self._labels), strict=True)
            for texture in (*draw.samplers, *draw.targets)
        }
        self._formulas = list(dict.fromkeys(size for size in _sizes_in(program) if not isinstance(size, int)))
        self._evaluate = evaluator(self._formulas)
        self._values: dict[Formula, int] = {}
        self._allocated_for: tuple[int, ...] | None = None
        self.is_closed = False
        try:
            for draw, label in zip(program.draws, self._labels, strict=True):
                acquire = functools.partial(self._driver.acquire, program.shaders[draw.shader], label)
                self._shaders.append(context.call(acquire))
            for number, texture in enumerate(program.textures):
                if texture.weights is not None:
                    purpose = f"the weights of {self._purpose(number)}"
                    self._textures[number] = context.call(functools.partial(memory.acquire_weights, texture, purpose))
        except BaseException:
            with contextlib.suppress(BackendError):
                context.call(self.close)
            raise

    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], keep: Sequence[bool]) -> list[Any]:
        try:
            self._draw_all(symbols, inputs)
            self._check_overflow_flags()
            outputs = [self._output(output, kept) for output, kept in zip(self.program.outputs, keep, strict=True)]
            self._driver.check("reading the outputs")
            return outputs
        finally:
            if not self._keep_textures:
                self._free_scratch()

    def step_seconds(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> dict[int, float]:
        times: list[float] = []

        def mark() -> None:
            self._driver.gl.Finish()
            times.append(time.perf_counter())

        self._draw_all(symbols, inputs, mark)
        seconds: dict[int, float] = {}
        for draw, start, end in zip(self.program.draws, times, times[1:], strict=False):
            if draw.step is not None:
                seconds[draw.step] = seconds.get(draw.step, 0) + end - start
        return seconds

    def step_sources(self) -> list[tuple[int, str, str]]:
        # Shaders are shared by their text, so the nodes' names are added only here.
        program = self.program
        used = dict.fromkeys((draw.step, draw.shader) for draw in program.draws)
        return [
            (step, "frag", _headed(program.shaders[n], program.origins[step])) for step, n in used if step is not None
        ]

    def close(self) -> None:
        self.is_closed = True
        self._free_scratch()
        while self._textures:
            self._memory.release_weights(self.program.textures[self._textures.popitem()[0]].key)
        while self._shaders:
            self._driver.release(self._shaders.pop())

    def _size(self, size: Formula) -> int:
        return size if isinstance(size, int) else self._values[size]

    def _purpose(self, texture: int) -> str:
        return self._purposes.get(texture, "an input")

    def _draw_all(
        self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], mark: Callable[[], None] = lambda: None
    ) -> None:
        gl, size = self._driver.gl, self._size
        self._allocate(symbols)
        for wanted, value in zip(self.program.inputs, inputs, strict=True):
            self._feed(wanted, value)
        for flag in self.program.overflow_flags:
            self._bind((flag.texture,))
            gl.Scissor(0, 0, flag.width, size(flag.rows))
            gl.Clear(GL.COLOR_BUFFER_BIT)
        self._driver.check("uploading the inputs")
        mark()
        pending = 0
        for draw, shader, label in zip(self.program.draws, self._shaders, self._labels, strict=True):
            self._bind(draw.targets)
            samplers, sizes = [self._textures[n] for n in draw.samplers], [size(n) for n in draw.sizes]
            for box, fetches in self._pieces(draw):
                if pending and pending + fetches > FETCHES_PER_FLUSH:
                    gl.Flush()
                    pending = 0
                self._driver.draw(shader, samplers, sizes, box)
                pending += fetches
            self._driver.check(f"running {label}")
            mark()

    def _pieces(self, draw: Draw) -> Iterator[tuple[tuple[int, int, int, int], int]]:
        """Scissor boxes that cover a draw, each with its cost."""
        rows, row_cost = self._size(draw.rows), self._size(draw.cost) * draw.width
        stride = max(FETCHES_PER_FLUSH // row_cost // 2 * 2, 2)
        for start in range(0, rows, stride):
            count = min(stride, rows - start)
            yield (0, start, draw.width, count), count * row_cost

    def _allocate(self, symbols: tuple[int, ...]) -> None:
        if symbols == self._allocated_for:
            return
        self._allocated_for = None
        self._values = dict(zip(self._formulas, self._evaluate(*symbols), strict=True))
        heights = {n: self._size(wanted.height) for n, wanted in enumerate(self.program.textures) if not wanted.weights}
        # Room to grow, so that a length which rises a little on each run does not allocate each time.
        outgrown = any(n in self._textures and self._textures[n].height < height for n, height in heights.items())
        if outgrown:
            self._free_scratch()
        try:
            for n, height in heights.items():
                wanted = self.program.textures[n]
                if outgrown and not isinstance(wanted.height, int):
                    height = min(height + height // 4, self._driver.max_side)
                if n not in self._textures:
                    self._textures[n] = self._memory.allocate(wanted.format, wanted.width, height, self._purpose(n))
        except BaseException:
            self._free_scratch()
            raise
        self._allocated_for = symbols

    def _free_scratch(self) -> None:
        self._allocated_for = None
        while self._framebuffers:
            self._driver.gl.delete("Framebuffers", self._framebuffers.popitem()[1])
        for number in [n for n in self._textures if self.program.textures[n].weights is None]:
            self._memory.free(self._textures.pop(number))

    def _bind(self, targets: tuple[int, ...]) -> None:
        if targets not in self._framebuffers:
            textures = [self._textures[n] for n in targets]
            self._framebuffers[targets] = self._driver.framebuffer(textures, self._purpose(targets[0]))
        self._driver.gl.BindFramebuffer(GL.FRAMEBUFFER, self._framebuffers[targets])

    def _feed(self, wanted: Transfer, value: Array | DeviceTensor) -> None:
        parts = [(number, self._size(rows)) for number, rows in wanted.textures]
        if isinstance(value, TextureTensor) and value.can_feed(self._context, wanted):
            self._bind((parts[0][0],))
            value.feed(wanted, parts[0][1])
            return
        array = np.asarray(value)
        if array.dtype.kind in "iu" and array.itemsize >= 4 and not wanted.format.endswith("ui") and array.size:
            extreme = max(int(array.min()), int(array.max()), key=abs)
            if abs(extreme) > EXACT_IN_FLOAT:
                raise UnsupportedError(f"{wanted.name!r} holds {extreme}: {_INEXACT}")
        texels = texels_of(array, wanted.format, wanted.lanes, wanted.width, sum(rows for _, rows in parts))
        for number, rows in parts:
            self._driver.upload(self._textures[number], texels[:rows])
            texels = texels[rows:]

    def _check_overflow_flags(self) -> None:
        raised: list[int] = []
        for flag in self.program.overflow_flags:
            self._bind((flag.texture,))
            numbers = self._driver.read("rgba8", flag.width, self._size(flag.rows)).view("<u4") & 0xFFFFFF
            self._driver.check("checking the range of integers")
            raised += np.unique(numbers[numbers > 0]).tolist()
        if raised:
            raise UnsupportedError(f"{self._labels[min(raised) - 1]} made an integer out of range: {_INEXACT}")

    def _output(self, output: Transfer, kept: bool) -> Array | DeviceTensor:
        shape = tuple(map(self._size, output.shape))
        if kept and len(output.textures) == 1:
            number, rows = output.textures[0]
            return TextureTensor(self._context, output, shape, self._textures[number], self._size(rows))
        parts = []
        for number, rows in output.textures:
            self._bind((number,))
            parts.append(self._driver.read(output.format, output.width, self._size(rows)))
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return elements_of(pixels, output.format, output.lanes, math.prod(shape), output.dtype).reshape(shape)


def _sizes_in(program: Program) -> Iterator[Formula]:
    yield from (texture.height for texture in program.textures)
    yield from (flag.rows for flag in program.overflow_flags)
    for draw in program.draws:
        yield from (draw.rows, draw.cost, *draw.sizes)
    for transfer in program.inputs + program.outputs:
        yield from (*transfer.shape, *(rows for _, rows in transfer.textures))


def _headed(source: str, origin: Sequence[str]) -> str:
    names = "".join(f"// {comment_text(label)}\n" for label in origin)
    return source.replace("// ", f"{names}// ", 1)
