"""Compiles programs side by side, and keeps their binaries on disk."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from glinfer.backend import DiskCache
from glinfer_opengl import Functions
from glinfer_wgpu_gl._runtime.driver import CompileError
from glinfer_wgpu_gl._runtime.gl import api

_POLL_SECONDS = 0.002


class ProgramBuilder:
    """Links programs from cached binaries, or else from their sources. `call` runs a function on the context's thread.

    Each call is short where the driver compiles in the background, and otherwise takes one program's time.
    """

    def __init__(self, gl: Functions, call: Callable[..., Any], cache: DiskCache | None, in_background: bool) -> None:
        self._gl, self._call, self._cache, self._in_background = gl, call, cache, in_background

    def build(self, programs: Sequence[int], sources: Sequence[str], meanwhile: Callable[[], None]) -> None:
        """`meanwhile` runs while they compile."""
        cache, call = self._cache, self._call
        pending: list[tuple[int, int, str]] = []
        try:
            for program, text in zip(programs, sources, strict=True):
                if shader := call(functools.partial(self._start, program, text, cache.read(text) if cache else None)):
                    pending.append((program, shader, text))
            meanwhile()
            binaries = {}
            for program, shader, text in pending:
                while not call(functools.partial(self._is_ready, program)):
                    time.sleep(_POLL_SECONDS)
                if binary := call(functools.partial(self._finish, program, shader, text)):
                    binaries[text] = binary
        finally:
            call(lambda: [self._gl.DeleteShader(shader) for _, shader, _ in pending])
        if cache and binaries:
            cache.write(binaries)

    def _start(self, program: int, text: str, saved: bytes | None) -> int | None:
        """The shader that has begun to compile, or None if the saved binary serves."""
        gl = self._gl
        if _restore(gl, program, saved):
            return None
        shader = gl.start_compiling(api.COMPUTE_SHADER, text)
        gl.ProgramParameteri(program, api.PROGRAM_BINARY_RETRIEVABLE, 1)
        gl.AttachShader(program, shader)
        gl.LinkProgram(program)
        return shader

    def _is_ready(self, program: int) -> bool:
        return not self._in_background or bool(self._gl.parameter("Program", program, api.COMPLETION_STATUS))

    def _finish(self, program: int, shader: int, text: str) -> bytes | None:
        gl = self._gl
        if not gl.parameter("Program", program, api.LINK_STATUS):
            raise CompileError(text, gl.info_log("Shader", shader) or gl.info_log("Program", program))
        gl.DetachShader(program, shader)
        return _binary(gl, program) if self._cache else None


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
