"""Compiles programs side by side, and keeps their binaries on disk."""

import ctypes
from collections.abc import Callable, Sequence

from glinfer.backend import DiskCache
from glinfer_wgpu_gl._runtime.driver import CompileError
from glinfer_wgpu_gl._runtime.gl import api
from glinfer_wgpu_gl._runtime.gl.api import Api


def build_programs(
    gl: Api, programs: Sequence[int], sources: Sequence[str], cache: DiskCache | None, meanwhile: Callable[[], None]
) -> None:
    """Give each of some new programs its source."""
    pending = [
        (p, text)
        for p, text in zip(programs, sources, strict=True)
        if not (cache and _restore(gl, p, cache.read(text)))
    ]
    shaders = [_start_compiling(gl, text) for _, text in pending]
    try:
        for (program, _), shader in zip(pending, shaders, strict=True):
            gl.ProgramParameteri(program, api.PROGRAM_BINARY_RETRIEVABLE, 1)
            gl.AttachShader(program, shader)
            gl.LinkProgram(program)
        meanwhile()
        for (program, text), shader in zip(pending, shaders, strict=True):
            if not gl.program_integer(program, api.LINK_STATUS):
                raise CompileError(text, _log(gl.GetShaderInfoLog, shader) or _log(gl.GetProgramInfoLog, program))
            gl.DetachShader(program, shader)
    finally:
        for shader in shaders:
            gl.DeleteShader(shader)
    if cache and pending:
        cache.write({text: binary for program, text in pending if (binary := _binary(gl, program))})


def _start_compiling(gl: Api, source: str) -> int:
    shader: int = gl.CreateShader(api.COMPUTE_SHADER)
    gl.ShaderSource(shader, 1, ctypes.byref(ctypes.c_char_p(source.encode())), None)
    gl.CompileShader(shader)
    return shader


def _restore(gl: Api, program: int, saved: bytes | None) -> bool:
    if saved is None:
        return False
    gl.ProgramBinary(program, int.from_bytes(saved[:4], "little"), saved[4:], len(saved) - 4)
    gl.GetError()  # a driver may refuse any binary
    return bool(gl.program_integer(program, api.LINK_STATUS))


def _binary(gl: Api, program: int) -> bytes | None:
    length = gl.program_integer(program, api.PROGRAM_BINARY_LENGTH)
    if not length:
        return None
    data, kind = ctypes.create_string_buffer(length), ctypes.c_uint()
    gl.GetProgramBinary(program, length, None, ctypes.byref(kind), data)
    return kind.value.to_bytes(4, "little") + data.raw


def _log(read: Callable[..., None], name: int) -> str:
    text = ctypes.create_string_buffer(4096)
    read(name, len(text), None, text)
    return text.value.decode(errors="replace").strip()
