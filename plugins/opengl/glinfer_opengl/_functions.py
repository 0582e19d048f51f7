"""Calls OpenGL through ctypes, with the function pointers of one context."""

import ctypes
import sys
from collections import Counter
from collections.abc import Callable
from ctypes import byref, c_bool, c_char_p, c_float, c_int, c_int64, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any, Literal

from glinfer.errors import BackendError

_TYPES: dict[str, Any] = {
    "-": None, "b": c_bool, "i": c_int, "u": c_uint, "q": c_uint64, "z": c_ssize_t, "f": c_float, "p": c_void_p,
    "s": c_char_p,
}  # fmt: skip
#: For each GL function, the type of its result and then those of its parameters, a letter each.
_SIGNATURES = {
    "ActiveTexture": "-u", "AttachShader": "-uu", "BindAttribLocation": "-uus", "BindBuffer": "-uu",
    "BindBufferBase": "-uuu", "BindBufferRange": "-uuuzz", "BindBuffersBase": "-uuip", "BindFramebuffer": "-uu",
    "BindTexture": "-uu", "BindVertexArray": "-u", "BufferData": "-uzpu", "BufferStorage": "-uzpu",
    "BufferSubData": "-uzzp", "CheckFramebufferStatus": "uu", "Clear": "-u", "ClientWaitSync": "upuq",
    "CompileShader": "-u", "CopyBufferSubData": "-uuzzz", "CreateProgram": "u", "CreateShader": "uu",
    "DeleteBuffers": "-ip", "DeleteFramebuffers": "-ip", "DeleteProgram": "-u", "DeleteQueries": "-ip",
    "DeleteShader": "-u", "DeleteSync": "-p", "DeleteTextures": "-ip", "DetachShader": "-uu", "Disable": "-u",
    "DispatchCompute": "-uuu", "DrawArrays": "-uii", "DrawBuffers": "-ip", "Enable": "-u",
    "EnableVertexAttribArray": "-u", "FenceSync": "puu", "Finish": "-", "Flush": "-", "FramebufferTexture2D": "-uuuui",
    "GenBuffers": "-ip", "GenFramebuffers": "-ip", "GenQueries": "-ip", "GenTextures": "-ip", "GenVertexArrays": "-ip",
    "GetError": "u", "GetGraphicsResetStatus": "u", "GetInteger64i_v": "-uup", "GetInteger64v": "-up",
    "GetIntegerv": "-up", "GetProgramBinary": "-uippp", "GetProgramInfoLog": "-uipp", "GetProgramiv": "-uup",
    "GetQueryObjectui64v": "-uup", "GetQueryiv": "-uup", "GetShaderInfoLog": "-uipp",
    "GetShaderPrecisionFormat": "-uupp", "GetShaderSource": "-uipp", "GetShaderiv": "-uup", "GetString": "su",
    "GetStringi": "suu", "GetTexImage": "-uiuup", "GetUniformLocation": "ius", "IsShader": "bu", "LinkProgram": "-u",
    "MapBufferRange": "puzzu", "MaxShaderCompilerThreads": "-u", "MemoryBarrier": "-u", "PixelStorei": "-ui",
    "ProgramBinary": "-uupi", "ProgramParameteri": "-uui", "QueryCounter": "-uu", "ReadPixels": "-iiiiuup",
    "Scissor": "-iiii", "ShaderSource": "-uipp", "TexImage2D": "-uiiiiiuup", "TexParameteri": "-uui",
    "TexSubImage2D": "-uiiiiiuup", "Uniform1i": "-ii", "Uniform2f": "-iff", "Uniform4f": "-iffff", "UnmapBuffer": "bu",
    "UseProgram": "-u", "VertexAttribPointer": "-uiuuip", "Viewport": "-iiii",
}  # fmt: skip
#: The calls of a compute driver that may wait for the device or the compiler, and so always release the GIL.
_WAITING = (
    "BufferData", "BufferStorage", "BufferSubData", "ClientWaitSync", "GetProgramiv", "GetQueryObjectui64v",
    "LinkProgram", "MapBufferRange", "ProgramBinary",
)  # fmt: skip


def bind(address: int, signature: str, *, holds_gil: bool = False) -> Callable[..., Any]:
    """The C function at an address. `signature` has a letter for its result and for each of its parameters."""
    if sys.platform == "win32":
        prototype = ctypes.WINFUNCTYPE
    else:
        prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    return prototype(*(_TYPES[letter] for letter in signature))(address)


def address_in(library: Any, name: str) -> int | None:
    """The address of a library's function, if it has one of that name."""
    return ctypes.cast(getattr(library, name, 0), c_void_p).value


class Functions:
    """The GL functions of one context: `gl.Flush()` is glFlush. Each is looked up at its first use.

    With `holds_gil`, the calls that do not wait keep the GIL, since releasing it costs more than they do.
    """

    def __init__(self, address_of: Callable[[str], int | None], *, holds_gil: bool) -> None:
        self._address_of, self._holds_gil = address_of, holds_gil
        #: For a function that this context has only through an extension, the ending of its name, such as "EXT".
        self.suffixes: dict[str, str] = {}
        #: How many names of each kind `generate` has made and `delete` has not yet freed.
        self.live: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        address = self._address_of(f"gl{name}{self.suffixes.get(name, '')}")
        if not address:
            raise BackendError(f"the driver has no gl{name}")
        function = bind(address, _SIGNATURES[name], holds_gil=self._holds_gil and name not in _WAITING)
        self.__dict__[name] = function
        return function

    def string(self, name: int, index: int | None = None) -> str:
        """The result of glGetString, or of glGetStringi if there is an index."""
        text = self.GetString(name) if index is None else self.GetStringi(name, index)
        return (text or b"").decode(errors="replace")

    def integer(self, name: int) -> int:
        """The result of glGetIntegerv, or the lesser of a pair. It is 0 if the context does not know the name."""
        values = (c_int * 2)(0, 2**31 - 1)
        self.GetIntegerv(name, values)
        return int(min(values))

    def integer64(self, name: int, index: int | None = None) -> int:
        """The result of glGetInteger64v, or of glGetInteger64i_v if there is an index."""
        value = c_int64()
        if index is None:
            self.GetInteger64v(name, byref(value))
        else:
            self.GetInteger64i_v(name, index, byref(value))
        return value.value

    def generate(self, kind: str) -> int:
        """Make a name among "Textures", "Buffers" and so on."""
        name = c_uint()
        getattr(self, f"Gen{kind}")(1, byref(name))
        self.live[kind] += 1
        return name.value

    def delete(self, kind: str, name: int) -> None:
        """Free a name that `generate` made."""
        getattr(self, f"Delete{kind}")(1, byref(c_uint(name)))
        self.live[kind] -= 1

    def start_compiling(self, stage: int, source: str) -> int:
        """Make a shader and have it compiled. The driver may work on it until its status is asked for."""
        shader: int = self.CreateShader(stage)
        self.ShaderSource(shader, 1, byref(c_char_p(source.encode())), None)
        self.CompileShader(shader)
        return shader

    def parameter(self, kind: Literal["Shader", "Program", "Query"], owner: int, name: int) -> int:
        """An integer property of a shader, a program or a query target, such as its link status."""
        value = c_int()
        getattr(self, f"Get{kind}iv")(owner, name, byref(value))
        return value.value

    def info_log(self, kind: Literal["Shader", "Program"], owner: int) -> str:
        """The start of the compiler's or the linker's messages."""
        text = ctypes.create_string_buffer(2000)
        getattr(self, f"Get{kind}InfoLog")(owner, len(text), None, text)
        return text.value.decode(errors="replace").strip()
