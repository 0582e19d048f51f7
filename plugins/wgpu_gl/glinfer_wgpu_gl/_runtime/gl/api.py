"""OpenGL's functions, from a moderngl context's loader. moderngl itself has no fences, mappings or binaries."""

import ctypes
import sys
from ctypes import c_char_p, c_int, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

COMPUTE_SHADER = 0x91B9
COMPILE_STATUS, LINK_STATUS = 0x8B81, 0x8B82
PROGRAM_BINARY_LENGTH, PROGRAM_BINARY_RETRIEVABLE = 0x8741, 0x8257
STORAGE_BUFFER, UNIFORM_BUFFER = 0x90D2, 0x8A11
COPY_READ_BUFFER, COPY_WRITE_BUFFER = 0x8F36, 0x8F37
PIXEL_PACK_BUFFER, PIXEL_UNPACK_BUFFER = 0x88EB, 0x88EC
STATIC_DRAW = 0x88E4
MAP_READ, MAP_WRITE, MAP_PERSISTENT, MAP_COHERENT, DYNAMIC_STORAGE, CLIENT_STORAGE = 1, 2, 0x40, 0x80, 0x100, 0x200
STORAGE_BARRIER, BUFFER_UPDATE_BARRIER, ALL_BARRIERS = 0x2000, 0x200, 0xFFFFFFFF
COMMANDS_COMPLETE, FLUSH_COMMANDS, TIMEOUT_EXPIRED, WAIT_FAILED = 0x9117, 1, 0x911B, 0x911D
TIMESTAMP, QUERY_RESULT = 0x8E28, 0x8866
OUT_OF_MEMORY, CONTEXT_LOST = 0x505, 0x507
MAX_INVOCATIONS, MAX_SHARED_BYTES, MAX_STORAGE_BLOCKS, MAX_BLOCK_BYTES = 0x90EB, 0x8262, 0x90DB, 0x90DE
SM_COUNT_NV, TOTAL_MEMORY_KB_NVX = 0x933B, 0x9047
TEXTURE_2D, RGBA, FLOAT = 0x0DE1, 0x1908, 0x1406

_TYPES: dict[str, Any] = {
    "v": None,
    "b": ctypes.c_bool,
    "u": c_uint,
    "i": c_int,
    "s": c_ssize_t,
    "p": c_void_p,
    "q": c_uint64,
    "t": c_char_p,
}
#: The result's type and then the parameters', a letter each.
_SIGNATURES = {
    "AttachShader": "vuu", "BindBuffer": "vuu", "BindBufferBase": "vuuu", "BindBufferRange": "vuuuss",
    "BindBuffersBase": "vuuip", "BindTexture": "vuu", "BufferData": "vuspu", "BufferStorage": "vuspu",
    "BufferSubData": "vussp", "ClientWaitSync": "upuq", "CompileShader": "vu", "CopyBufferSubData": "vuusss",
    "CreateProgram": "u", "CreateShader": "uu", "DeleteBuffers": "vip", "DeleteProgram": "vu", "DeleteQueries": "vip",
    "DeleteShader": "vu", "DeleteSync": "vp", "DetachShader": "vuu", "DispatchCompute": "vuuu", "FenceSync": "puu",
    "Flush": "v", "GenBuffers": "vip", "GenQueries": "vip", "GetBufferSubData": "vussp", "GetError": "u",
    "GetGraphicsResetStatus": "u", "GetInteger64i_v": "vuup", "GetInteger64v": "vup", "GetProgramBinary": "vuippp",
    "GetProgramInfoLog": "vuipp", "GetProgramiv": "vuup", "GetQueryObjectui64v": "vuup", "GetShaderInfoLog": "vuipp",
    "GetString": "tu", "GetTexImage": "vuiuup", "LinkProgram": "vu", "MapBufferRange": "pussu",
    "MaxShaderCompilerThreadsARB": "vu", "MemoryBarrier": "vu", "PixelStorei": "vui", "ProgramBinary": "vuupi",
    "ProgramParameteri": "vuui", "QueryCounter": "vuu", "ShaderSource": "vuipp", "TexSubImage2D": "vuiiiiiuup",
    "UseProgram": "vu", "IsShader": "bu", "GetShaderSource": "vuipp",
}  # fmt: skip
#: The calls that may wait. The others keep the interpreter's lock, since giving it up costs more than they do.
_WAITING = (
    "BufferStorage", "BufferSubData", "ClientWaitSync", "GetBufferSubData", "GetProgramiv", "GetQueryObjectui64v",
    "LinkProgram", "ProgramBinary",
)  # fmt: skip


class Api:
    """`gl.BindBuffer(...)` is glBindBuffer."""

    def __init__(self, context: Any) -> None:
        self._load = context.mglo._context.load_opengl_function

    def __getattr__(self, name: str) -> Any:
        if sys.platform == "win32":
            prototype = ctypes.WINFUNCTYPE
        else:
            prototype = ctypes.CFUNCTYPE if name in _WAITING else ctypes.PYFUNCTYPE
        function = prototype(*(_TYPES[letter] for letter in _SIGNATURES[name]))(self._load(f"gl{name}"))
        setattr(self, name, function)
        return function

    def integer(self, name: int, index: int | None = None) -> int:
        value = ctypes.c_int64()
        if index is None:
            self.GetInteger64v(name, ctypes.byref(value))
        else:
            self.GetInteger64i_v(name, index, ctypes.byref(value))
        return value.value

    def program_integer(self, program: int, name: int) -> int:
        value = c_int()
        self.GetProgramiv(program, name, ctypes.byref(value))
        return value.value
