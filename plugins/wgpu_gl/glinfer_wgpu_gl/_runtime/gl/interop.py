"""GL interop: runs in the caller's moderngl context, copies its buffers and textures, and restores its state."""

import contextlib
import ctypes
import math
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from glinfer import dtypes
from glinfer.backend import Worker
from glinfer.dtypes import DType
from glinfer.errors import BackendError, InputError
from glinfer_opengl import Context
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._runtime.driver import CALLERS_INDEX, Copy, Resource, check_shareable, shape_of_buffer
from glinfer_wgpu_gl._runtime.gl import api
from glinfer_wgpu_gl._runtime.gl.driver import GlDriver
from glinfer_wgpu_gl._runtime.gl.programs import ProgramBuilder

_Result = TypeVar("_Result")
_CURRENT_PROGRAM, _TEXTURE_BINDING_2D = 0x8B8D, 0x8069
#: Each target that glinfer binds, and the query for what is bound to it.
_BINDINGS = {
    api.STORAGE_BUFFER: 0x90D3, api.UNIFORM_BUFFER: 0x8A28, api.COPY_READ_BUFFER: 0x8F36,
    api.COPY_WRITE_BUFFER: 0x8F37, api.PIXEL_PACK_BUFFER: 0x88ED, api.PIXEL_UNPACK_BUFFER: 0x88EF,
}  # fmt: skip
#: Swapping, row length, skipped rows and pixels, and alignment: for unpacking, then for packing.
_PIXEL_STORE = {
    0x0CF0: 0, 0x0CF2: 0, 0x0CF3: 0, 0x0CF4: 0, 0x0CF5: 4,
    0x0D00: 0, 0x0D02: 0, 0x0D03: 0, 0x0D04: 0, 0x0D05: 4,
}  # fmt: skip

_REORDER = """#version 430
layout(local_size_x = 64) in;
layout(std430, binding = 0) buffer Pixels {{ vec4 pixels[]; }};
layout(std430, binding = 1) buffer Elements {{ float elements[]; }};

void main() {{
    int pixel = int(gl_GlobalInvocationID.y) * {width} + int(gl_GlobalInvocationID.x);
    if (gl_GlobalInvocationID.x < {width}u) {{
        vec4 colour = {start};
        for (int channel = 0; channel < {channels}; channel++) {{
            int at = pixel * {pixel_stride} + channel * {channel_stride};
            {move};
        }}
        pixels[pixel] = colour;
    }}
}}
"""


class _BorrowedDriver(GlDriver):
    def __init__(self, context: Any) -> None:
        load = context.mglo._context.load_opengl_function  # noqa: SLF001 (moderngl has no public loader)
        super().__init__(Context(load, holds_gil=True), CALLERS_INDEX, None)
        self.owner = context
        self._thread = threading.get_ident()
        self._depth = 0
        self._reorder: dict[str, Resource] = {}
        # No portable call says which context is current, but only this one has a shader with this text.
        self._mark, self._mark_text = self.gl.CreateShader(api.COMPUTE_SHADER), f"// {uuid.uuid4()}".encode()
        self.gl.ShaderSource(self._mark, 1, ctypes.byref(ctypes.c_char_p(self._mark_text)), None)

    def call(self, function: Callable[[], _Result]) -> _Result:
        if threading.get_ident() != self._thread:
            raise BackendError("a session in the caller's context can be used only on that context's thread")
        if self._depth:
            return function()
        self.lost |= _is_released(self.owner)
        self.check_alive()
        if not self._is_current():
            raise BackendError("the session's context is not the current one: use the session inside `with context:`")
        with self._state_kept():
            return super().call(function)

    def _is_current(self) -> bool:
        text = ctypes.create_string_buffer(len(self._mark_text) + 1)
        if self.gl.IsShader(self._mark):
            self.gl.GetShaderSource(self._mark, len(text), None, text)
        return text.value == self._mark_text

    def trim(self) -> None:
        super().trim()
        self._reorder = {}

    @contextlib.contextmanager
    def _state_kept(self) -> Iterator[None]:
        gl = self.gl
        gl.GetError()  # the caller's, which must not be taken for ours
        slots = [(api.UNIFORM_BUFFER, 0), *((api.STORAGE_BUFFER, slot) for slot in range(self.limits.bindings))]
        # The queries for a slot's start and size follow that for its buffer.
        ranges = [[gl.integer64(_BINDINGS[target] + n, slot) for n in range(3)] for target, slot in slots]
        buffers = {target: gl.integer64(query) for target, query in _BINDINGS.items()}
        settings = {name: gl.integer64(name) for name in _PIXEL_STORE}
        program, texture = gl.integer64(_CURRENT_PROGRAM), gl.integer64(_TEXTURE_BINDING_2D)
        for name, value in _PIXEL_STORE.items():
            gl.PixelStorei(name, value)
        gl.MemoryBarrier(api.ALL_BARRIERS)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            for (target, slot), (buffer, start, size) in zip(slots, ranges, strict=True):
                if buffer and size:
                    gl.BindBufferRange(target, slot, buffer, start, size)
                else:
                    gl.BindBufferBase(target, slot, buffer)
            for target, buffer in buffers.items():
                gl.BindBuffer(target, buffer)
            for name, value in settings.items():
                gl.PixelStorei(name, value)
            gl.UseProgram(program)
            gl.BindTexture(api.TEXTURE_2D, texture)
            gl.GetError()  # a program that the caller released while it was in use is now gone

    def import_from(
        self, foreign: Any, dtype: DType, shape: Sequence[int | None]
    ) -> tuple[Resource, tuple[int, ...]] | None:
        kind = self._kind_of(foreign)
        if kind is None:
            return None
        if kind == "buffer":
            actual = shape_of_buffer(foreign.size, dtype, shape)
            buffer = self.allocate(Format.wide(dtype).nbytes(math.prod(actual)))
            self.copy(Copy(foreign.glo, buffer.handle, foreign.size))
        else:
            actual, planar = _picture_shape(foreign, dtype, shape)
            buffer, pixels = self.allocate(Format.wide(dtype).nbytes(math.prod(actual))), self._pixels_for(foreign)
            self.gl.BindBuffer(api.PIXEL_PACK_BUFFER, pixels.handle)
            self.gl.GetTexImage(api.TEXTURE_2D, 0, api.RGBA, api.FLOAT, None)
            self._move_channels(foreign, pixels, buffer, actual, planar, to_texture=False)
        self.check("reading the caller's memory")
        return buffer, actual

    def export_to(self, foreign: Any, buffer: Resource, dtype: DType, shape: tuple[int, ...]) -> None:
        kind = self._kind_of(foreign)
        if kind is None:
            raise InputError(f"cannot write into a {type(foreign).__name__}: give a moderngl Buffer or Texture")
        if kind == "buffer":
            check_shareable(dtype)
            nbytes = math.prod(shape) * dtype.itemsize
            if nbytes > foreign.size:
                raise InputError(f"the output has {nbytes} bytes, and the buffer only {foreign.size}")
            self.copy(Copy(buffer.handle, foreign.glo, nbytes))
        else:
            planar, pixels = _picture_shape(foreign, dtype, shape)[1], self._pixels_for(foreign)
            self._move_channels(foreign, pixels, buffer, shape, planar, to_texture=True)
            self.gl.BindBuffer(api.PIXEL_UNPACK_BUFFER, pixels.handle)
            self.gl.TexSubImage2D(api.TEXTURE_2D, 0, 0, 0, *foreign.size, api.RGBA, api.FLOAT, None)
        self.check("writing into the caller's memory")

    def _kind_of(self, foreign: Any) -> str | None:
        import moderngl  # the caller has it, since the context is moderngl's

        if not isinstance(foreign, moderngl.Buffer | moderngl.Texture):
            return None
        if foreign.ctx is not self.owner:
            raise InputError("the buffer or texture belongs to another context than the session's")
        if _is_released(foreign):
            raise InputError("the buffer or texture has been released")
        return "buffer" if isinstance(foreign, moderngl.Buffer) else "texture"

    def _pixels_for(self, texture: Any) -> Resource:
        """Bind a texture, and allocate a buffer that can hold its pixels as RGBA floats."""
        self.gl.BindTexture(api.TEXTURE_2D, texture.glo)
        return self.allocate(16 * texture.width * texture.height)

    def _move_channels(
        self,
        texture: Any,
        pixels: Resource,
        elements: Resource,
        shape: Sequence[int],
        planar: bool,
        *,
        to_texture: bool,
    ) -> None:
        gl, area = self.gl, texture.width * texture.height
        channels = math.prod(shape) // area
        source = _REORDER.format(
            width=texture.width,
            channels=channels,
            pixel_stride=1 if planar else channels,
            channel_stride=area if planar else 1,
            start="vec4(0.0, 0.0, 0.0, 1.0)" if to_texture else "pixels[pixel]",
            move="colour[channel] = elements[at]" if to_texture else "elements[at] = colour[channel]",
        )
        program = self._reorder.pop(source, None)
        if program is None:
            program = Resource(self, "program", gl.CreateProgram(), gl.DeleteProgram)
            ProgramBuilder(gl, lambda here: here(), None, False).build([program.handle], [source], lambda: None)
        self._reorder = {**dict(list(self._reorder.items())[-7:]), source: program}
        gl.UseProgram(program.handle)
        gl.BindBufferBase(api.STORAGE_BUFFER, 0, pixels.handle)
        gl.BindBufferBase(api.STORAGE_BUFFER, 1, elements.handle)
        gl.DispatchCompute(-(-texture.width // 64), texture.height, 1)
        gl.MemoryBarrier(api.ALL_BARRIERS)


def _is_released(owner: Any) -> bool:
    return type(owner.mglo).__name__ == "InvalidObject"


def _picture_shape(texture: Any, dtype: DType, shape: Sequence[int | None]) -> tuple[tuple[int, ...], bool]:
    """The shape in which a model sees a texture, and whether its channels come first."""
    if dtype != dtypes.FLOAT32 or not texture.dtype.startswith(("f", "n")) or texture.samples or texture.depth:
        raise InputError("a texture must be a plain one of floats or normalised integers, and its tensor float32")
    batch = (1,) * (len(shape) - 3)
    # The model may take fewer channels than the texture has, as RGB of RGBA.
    for channels in range(texture.components, 0, -1):
        forms = [
            ((*batch, channels, texture.height, texture.width), True),
            ((*batch, texture.height, texture.width, channels), False),
        ]
        for actual, planar in forms if len(shape) >= 3 else [((texture.height, texture.width), True)]:
            if len(actual) == len(shape) and all(n in (None, m) for n, m in zip(shape, actual, strict=True)):
                return actual, planar
    raise InputError(
        f"a texture of {texture.width} x {texture.height} x {texture.components} does not fit the shape {list(shape)}"
    )


#: The drivers are kept as long as their contexts, since what a dropped session held is freed in the next one's call.
_borrowed: dict[int, _BorrowedDriver] = {}


def borrowed_driver(context: Any) -> GlDriver:
    """The driver in a caller's moderngl context, which all the sessions in that context share."""
    if getattr(context, "version_code", 0) < 430 or _is_released(context):
        raise BackendError("context must be a live moderngl context of OpenGL 4.3 or later: create it with require=430")
    Worker.refuse_fork()
    for key, driver in list(_borrowed.items()):
        if driver.lost or _is_released(driver.owner):
            _borrowed.pop(key, None)
    if id(context) not in _borrowed:
        _borrowed[id(context)] = _BorrowedDriver(context)
    return _borrowed[id(context)]
