"""Compiles programs side by side, and keeps their binaries on disk."""

import ctypes
from collections.abc import Callable, Sequence

from glinfer.backend import DiskCache
from glinfer_opengl import Functions
from glinfer_wgpu_gl._runtime.driver import CompileError
from glinfer_wgpu_gl._runtime.gl import api


def build_programs(
    gl: Functions,
    programs: Sequence[int],
    sources: Sequence[str],
    cache: DiskCache | None,
    meanwhile: Callable[[], None],
) -> None:
    """Link new programs from cached binaries, or else from their sources. `meanwhile` runs while they compile."""
    pending = [
        (p, text)
        for p, text in zip(programs, sources, strict=True)
        if not (cache and _restore(gl, p, cache.read(text)))
    ]
    shaders = [gl.start_compiling(api.COMPUTE_SHADER, text) for _, text in pending]
    try:
        for (program, _), shader in zip(pending, shaders, strict=True):
            gl.ProgramParameteri(program, api.PROGRAM_BINARY_RETRIEVABLE, 1)
            gl.AttachShader(program, shader)
            gl.LinkProgram(program)
        meanwhile()
        for (program, text), shader in zip(pending, shaders, strict=True):
            if not gl.parameter("Program", program, api.LINK_STATUS):
                raise CompileError(text, gl.info_log("Shader", shader) or gl.info_log("Program", program))
            gl.DetachShader(program, shader)
    finally:
        for shader in shaders:
            gl.DeleteShader(shader)
    if cache and pending:
        cache.write({text: binary for program, text in pending if (binary := _binary(gl, program))})


def _restore(gl: Functions, program: int, saved: bytes | None) -> bool:
    if saved is None:
        return False
    gl.ProgramBinary(program, int.from_bytes(saved[:4], "little"), saved[4:], len(saved) - 4)
    gl.GetError()  # a driver may refuse any binary
    return bool(gl.parameter("Program", program, api.LINK_STATUS))


def _binary(gl: Functions, program: int) -> bytes | None:
    length = gl.parameter("Program", program, api.PROGRAM_BINARY_LENGTH)
    if not length:
        return None
    data, kind = ctypes.create_string_buffer(length), ctypes.c_uint()
    gl.GetProgramBinary(program, length, None, ctypes.byref(kind), data)
    return kind.value.to_bytes(4, "little") + data.raw
