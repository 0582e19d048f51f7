"""One context's textures, framebuffers and programs, with every failure turned into an error."""

import contextlib
import ctypes
import logging
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glinfer.dtypes import Array
from glinfer.errors import BackendError, DeviceLostError
from glinfer_webgl_compat._compile.description import CORNERS, OPAQUE, Format
from glinfer_webgl_compat._compile.shader import vertex_source
from glinfer_webgl_compat._compile.texels import CHANNELS
from glinfer_webgl_compat._runtime import gl as GL
from glinfer_webgl_compat._runtime.native import NativeContext

_log = logging.getLogger("glinfer")
#: How many programs that no plan uses are kept, in case one is wanted again.
IDLE_PROGRAMS = 256
#: For each format: the sized internal format, the format and the type of an upload.
_FORMATS: dict[Format, tuple[int, int, int]] = {
    "r32f": (GL.R32F, GL.RED, GL.FLOAT),
    "rgba32f": (GL.RGBA32F, GL.RGBA, GL.FLOAT),
    "rgba16f": (GL.RGBA16F, GL.RGBA, GL.HALF_FLOAT),
    "rgba8": (GL.RGBA8, GL.RGBA, GL.UNSIGNED_BYTE),
    "r32ui": (GL.R32UI, GL.RED_INTEGER, GL.UNSIGNED_INT),
    "rg32ui": (GL.RG32UI, GL.RG_INTEGER, GL.UNSIGNED_INT),
}


@dataclass(frozen=True)
class GLTexture:
    name: int
    format: Format
    width: int
    height: int

    @property
    def nbytes(self) -> int:
        channel, count = CHANNELS[self.format]
        return self.width * self.height * channel.itemsize * count


@dataclass(eq=False)
class Program:
    """`sizes` and `scales` are the locations of those uniforms."""

    name: int
    source: str
    sizes: list[int]
    scales: list[int]
    users: int = 0


class Driver:
    """Used only on the thread on which its context is current."""

    def __init__(self, native: NativeContext, glsl: int) -> None:
        self.native, self.glsl = native, glsl
        self.gl = gl = GL.Functions(native.address_of)
        self.renderer, self.version = (
            gl.GetString(name).decode(errors="replace") for name in (GL.RENDERER, GL.VERSION)
        )
        self.is_es2 = self.version.startswith("OpenGL ES 2")
        self.lost = False
        self._programs: dict[str, Program] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()
        gl.suffixes["GetGraphicsResetStatus"] = "ARB" if glsl == 330 else "EXT"
        gl.suffixes["DrawBuffers"] = "EXT" if self.is_es2 else ""
        self.max_side = min(gl.integer(GL.MAX_TEXTURE_SIZE), gl.integer(GL.MAX_VIEWPORT_DIMS))
        if glsl == 330:
            gl.BindVertexArray(gl.generate("VertexArrays"))
        corners = np.array(CORNERS, np.float32)
        gl.BindBuffer(GL.ARRAY_BUFFER, gl.generate("Buffers"))
        gl.BufferData(GL.ARRAY_BUFFER, corners.nbytes, corners.ctypes.data, GL.STATIC_DRAW)
        gl.VertexAttribPointer(0, 2, GL.FLOAT, 0, 0, None)
        gl.EnableVertexAttribArray(0)
        gl.Viewport(0, 0, self.max_side, self.max_side)
        gl.Enable(GL.SCISSOR_TEST)
        gl.Disable(GL.DITHER)
        self._vertex_shader = self._shader(GL.VERTEX_SHADER, vertex_source(glsl), "every draw")
        self.check("setting up the context")

    def check(self, doing: str) -> None:
        """Raise if anything has failed since the last check."""
        errors: set[int] = set()
        while (error := self.gl.GetError()) and error not in errors:
            errors.add(error)
        if self.lost or GL.CONTEXT_LOST in errors or (self.native.reports_resets and self.gl.GetGraphicsResetStatus()):
            self.lost = True
            raise DeviceLostError(
                f"the GL context was lost while {doing}: this session is dead, but a new one will work"
            )
        if GL.OUT_OF_MEMORY in errors:
            raise BackendError(f"the device ran out of memory while {doing}")
        if errors:
            raise BackendError(f"GL error {min(errors):#06x} while {doing}")

    def texture(self, format: Format, width: int, height: int, purpose: str, texels: Array | None = None) -> GLTexture:
        gl = self.gl
        texture = GLTexture(gl.generate("Textures"), format, width, height)
        gl.BindTexture(GL.TEXTURE_2D, texture.name)
        for parameter in (GL.TEXTURE_MIN_FILTER, GL.TEXTURE_MAG_FILTER):
            gl.TexParameteri(GL.TEXTURE_2D, parameter, GL.NEAREST)
        for parameter in (GL.TEXTURE_WRAP_S, GL.TEXTURE_WRAP_T):
            gl.TexParameteri(GL.TEXTURE_2D, parameter, GL.CLAMP_TO_EDGE)
        internal, layout, kind = self._format(format)
        pointer = None if texels is None else texels.ctypes.data
        gl.TexImage2D(GL.TEXTURE_2D, 0, internal, width, height, 0, layout, kind, pointer)
        try:
            self.check(f"making a texture of {texture.nbytes:,} bytes for {purpose}")
        except BackendError:
            self.delete_texture(texture)
            raise
        return texture

    def delete_texture(self, texture: GLTexture) -> None:
        self.gl.delete("Textures", texture.name)

    def live_objects(self) -> dict[str, int]:
        """How many objects all the sessions of this context hold."""
        textures, framebuffers = self.gl.live["Textures"], self.gl.live["Framebuffers"]
        return {"live_textures": textures, "live_framebuffers": framebuffers, "live_programs": len(self._programs)}

    def upload(self, texture: GLTexture, texels: Array) -> None:
        _, layout, kind = self._format(texture.format)
        self.gl.BindTexture(GL.TEXTURE_2D, texture.name)
        self.gl.TexSubImage2D(
            GL.TEXTURE_2D, 0, 0, 0, texels.shape[1], texels.shape[0], layout, kind, texels.ctypes.data
        )

    def framebuffer(self, targets: Sequence[GLTexture], purpose: str) -> int:
        """A new framebuffer, which is left bound."""
        gl = self.gl
        name = gl.generate("Framebuffers")
        gl.BindFramebuffer(GL.FRAMEBUFFER, name)
        points = [GL.COLOR_ATTACHMENT0 + n for n in range(len(targets))]
        for point, target in zip(points, targets, strict=True):
            gl.FramebufferTexture2D(GL.FRAMEBUFFER, point, GL.TEXTURE_2D, target.name, 0)
        if len(targets) > 1:
            gl.DrawBuffers(len(points), (ctypes.c_uint * len(points))(*points))
        if (status := gl.CheckFramebufferStatus(GL.FRAMEBUFFER)) != GL.FRAMEBUFFER_COMPLETE:
            gl.delete("Framebuffers", name)
            self.check(f"making a framebuffer for {purpose}")
            raise BackendError(f"cannot draw to {targets[0].format} textures for {purpose}: status {status:#06x}")
        return name

    def read(self, format: Format, width: int, rows: int) -> Array:
        """Pixels of the bound framebuffer, with four channels each."""
        if format.endswith("ui"):
            layout, kind, dtype = GL.RGBA_INTEGER, GL.UNSIGNED_INT, "uint32"
        else:
            layout, kind, dtype = (
                (GL.RGBA, GL.UNSIGNED_BYTE, "uint8") if format == "rgba8" else (GL.RGBA, GL.FLOAT, "f4")
            )
        pixels = np.empty((rows, width, 4), dtype)
        self.gl.ReadPixels(0, 0, width, rows, layout, kind, pixels.ctypes.data)
        return pixels

    def draw(
        self, program: Program, samplers: Sequence[GLTexture], sizes: Sequence[int], box: tuple[int, int, int, int]
    ) -> None:
        """Shade a box of the bound framebuffer."""
        gl = self.gl
        gl.UseProgram(program.name)
        for unit, texture in enumerate(samplers):
            gl.ActiveTexture(GL.TEXTURE0 + unit)
            gl.BindTexture(GL.TEXTURE_2D, texture.name)
        for location, texture in zip(program.scales, samplers, strict=False):
            gl.Uniform2f(location, 1 / texture.width, 1 / texture.height)
        for location, size in zip(program.sizes, sizes, strict=True):
            gl.Uniform1i(location, size)
        gl.Scissor(*box)
        gl.DrawArrays(GL.TRIANGLE_STRIP, 0, 4)

    def draw_once(
        self, source: str, samplers: Sequence[GLTexture], sizes: Sequence[int], box: tuple[int, int, int, int]
    ) -> None:
        program = self.acquire(source, "a copy")
        self.draw(program, samplers, sizes, box)
        self.release(program)

    def acquire(self, source: str, purpose: str) -> Program:
        """The program of a fragment shader, until it is released."""
        if source not in self._programs:
            _log.debug("compiling the shader for %s", purpose)
            self._programs[source] = self._link(source, purpose)
        self._idle.pop(source, None)
        self._programs[source].users += 1
        return self._programs[source]

    def release(self, program: Program) -> None:
        program.users -= 1
        if not program.users:
            self._idle[program.source] = None
        while len(self._idle) > IDLE_PROGRAMS:
            self.gl.DeleteProgram(self._programs.pop(self._idle.popitem(last=False)[0]).name)

    def _format(self, format: Format) -> tuple[int, int, int]:
        internal, layout, kind = _FORMATS[format]
        if self.is_es2:
            return layout, layout, GL.HALF_FLOAT_OES if kind == GL.HALF_FLOAT else kind
        return internal, layout, kind

    def _shader(self, stage: int, source: str, purpose: str) -> int:
        gl = self.gl
        shader: int = gl.CreateShader(stage)
        gl.ShaderSource(shader, 1, ctypes.byref(ctypes.c_char_p(source.encode())), None)
        gl.CompileShader(shader)
        self._require("Shader", shader, GL.COMPILE_STATUS, f"compiling the shader for {purpose}")
        return shader

    def _link(self, source: str, purpose: str) -> Program:
        gl = self.gl
        with contextlib.ExitStack() as cleanup:
            fragment = self._shader(GL.FRAGMENT_SHADER, source, purpose)
            cleanup.callback(gl.DeleteShader, fragment)
            name = gl.CreateProgram()
            gl.AttachShader(name, self._vertex_shader)
            gl.AttachShader(name, fragment)
            gl.BindAttribLocation(name, 0, b"corner")
            gl.LinkProgram(name)
            self._require("Program", name, GL.LINK_STATUS, f"linking the shader for {purpose}")

        def locations(prefix: str) -> list[int]:
            declared = re.findall(rf"^uniform .* ({prefix}\d*);$", source, re.MULTILINE)
            return [gl.GetUniformLocation(name, uniform.encode()) for uniform in declared]

        gl.UseProgram(name)
        for unit, location in enumerate(locations("texture")):
            gl.Uniform1i(location, unit)
        for location in locations("opaque"):
            gl.Uniform4f(location, *OPAQUE)
        return Program(name, source, locations("size"), locations("scale"))

    def _require(self, kind: str, name: int, status: int, doing: str) -> None:
        """Raise with the driver's log, and delete the shader or the program, unless it has a status."""
        succeeded, log = ctypes.c_int(), ctypes.create_string_buffer(2000)
        getattr(self.gl, f"Get{kind}iv")(name, status, ctypes.byref(succeeded))
        if not succeeded.value:
            getattr(self.gl, f"Get{kind}InfoLog")(name, len(log), None, log)
            getattr(self.gl, f"Delete{kind}")(name)
            self.check(doing)
            raise BackendError(f"{doing} failed: {log.value.decode(errors='replace').strip()}")
