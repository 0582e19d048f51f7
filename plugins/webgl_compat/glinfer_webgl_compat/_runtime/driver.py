"""One context's textures, framebuffers and programs, with every failure turned into an error."""

import contextlib
import ctypes
import logging
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from glinfer.dtypes import Array
from glinfer.errors import BackendError
from glinfer_opengl import Context
from glinfer_webgl_compat._glsl import vertex_source
from glinfer_webgl_compat._program import CORNERS, OPAQUE, Format
from glinfer_webgl_compat._runtime import gl as GL
from glinfer_webgl_compat._texels import CHANNELS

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
class GLProgram:
    """A linked fragment shader. `sizes` and `scales` are the locations of its uniforms of those names."""

    name: int
    source: str
    sizes: list[int]
    scales: list[int]
    users: int = 0


class Driver:
    """Makes and draws to textures in a context. It is used only on the thread on which that context is current."""

    def __init__(self, context: Context, glsl: int) -> None:
        self.gl = gl = context.gl
        self.glsl, self.renderer, self.check = glsl, context.renderer, context.check
        self.is_es2 = context.version.is_es and context.version.major == 2
        self._programs: dict[str, GLProgram] = {}
        self.compiled = 0
        self._idle: OrderedDict[str, None] = OrderedDict()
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
        """Make a framebuffer that draws to some textures, and leave it bound."""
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
        """Read the pixels of the bound framebuffer, with four channels each."""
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
        self, program: GLProgram, samplers: Sequence[GLTexture], sizes: Sequence[int], box: tuple[int, int, int, int]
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

    def acquire(self, source: str, purpose: str) -> GLProgram:
        """Get the program of a fragment shader, compiling it if need be. Give it back with `release`."""
        if source not in self._programs:
            _log.debug("compiling the shader for %s", purpose)
            self._programs[source] = self._link(source, purpose)
            self.compiled += 1
        self._idle.pop(source, None)
        self._programs[source].users += 1
        return self._programs[source]

    def release(self, program: GLProgram) -> None:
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
        shader = self.gl.start_compiling(stage, source)
        self._require("Shader", shader, GL.COMPILE_STATUS, f"compiling the shader for {purpose}")
        return shader

    def _link(self, source: str, purpose: str) -> GLProgram:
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
        return GLProgram(name, source, locations("size"), locations("scale"))

    def _require(self, kind: Literal["Shader", "Program"], name: int, status: int, doing: str) -> None:
        """If a shader did not compile or a program did not link, delete it and raise with the driver's log."""
        if not self.gl.parameter(kind, name, status):
            log = self.gl.info_log(kind, name)
            getattr(self.gl, f"Delete{kind}")(name)
            self.check(doing)
            raise BackendError(f"{doing} failed: {log}")
