"""The driver's boundary: the GL calls that are used, bound for one context.

PyOpenGL finds the libraries. Its own wrappers are not used, since they fix their function pointers and their error
checking for the whole process, which the application may be using too.
"""

import ctypes
from collections import Counter
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int, c_ssize_t, c_uint, c_void_p
from typing import Any

from glinfer.errors import BackendError

_TYPES = {"i": c_int, "u": c_uint, "f": c_float, "p": c_void_p, "s": c_char_p, "z": c_ssize_t, "-": None}

#: For each call, the type of its result and then those of its arguments. WebGL 1 has all but the last four.
_SIGNATURES = {
    "ActiveTexture": "-u",
    "AttachShader": "-uu",
    "BindAttribLocation": "-uus",
    "BindBuffer": "-uu",
    "BindFramebuffer": "-uu",
    "BindTexture": "-uu",
    "BufferData": "-uzpu",
    "CheckFramebufferStatus": "uu",
    "Clear": "-u",
    "CompileShader": "-u",
    "CreateProgram": "u",
    "CreateShader": "uu",
    "DeleteFramebuffers": "-ip",
    "DeleteProgram": "-u",
    "DeleteShader": "-u",
    "DeleteTextures": "-ip",
    "Disable": "-u",
    "DrawArrays": "-uii",
    "Enable": "-u",
    "EnableVertexAttribArray": "-u",
    "Finish": "-",
    "Flush": "-",
    "FramebufferTexture2D": "-uuuui",
    "GenBuffers": "-ip",
    "GenFramebuffers": "-ip",
    "GenTextures": "-ip",
    "GetError": "u",
    "GetIntegerv": "-up",
    "GetProgramInfoLog": "-uipp",
    "GetProgramiv": "-uup",
    "GetShaderInfoLog": "-uipp",
    "GetShaderPrecisionFormat": "-uupp",
    "GetShaderiv": "-uup",
    "GetString": "su",
    "GetUniformLocation": "ius",
    "LinkProgram": "-u",
    "ReadPixels": "-iiiiuup",
    "Scissor": "-iiii",
    "ShaderSource": "-uipp",
    "TexImage2D": "-uiiiiiuup",
    "TexParameteri": "-uui",
    "TexSubImage2D": "-uiiiiiuup",
    "Uniform1i": "-ii",
    "Uniform2f": "-iff",
    "Uniform4f": "-iffff",
    "UseProgram": "-u",
    "VertexAttribPointer": "-uiuuip",
    "Viewport": "-iiii",
    "BindVertexArray": "-u",
    "DrawBuffers": "-ip",
    "GenVertexArrays": "-ip",
    "GetGraphicsResetStatus": "u",
}

ARRAY_BUFFER = 0x8892
CLAMP_TO_EDGE = 0x812F
COLOR_ATTACHMENT0 = 0x8CE0
COLOR_BUFFER_BIT = 0x4000
COMPILE_STATUS = 0x8B81
CONTEXT_LOST = 0x0507
DITHER = 0x0BD0
FLOAT = 0x1406
FRAGMENT_SHADER = 0x8B30
FRAMEBUFFER = 0x8D40
FRAMEBUFFER_COMPLETE = 0x8CD5
HALF_FLOAT = 0x140B
HALF_FLOAT_OES = 0x8D61
HIGH_FLOAT = 0x8DF2
HIGH_INT = 0x8DF5
LINK_STATUS = 0x8B82
MAX_COLOR_ATTACHMENTS = 0x8CDF
MAX_DRAW_BUFFERS = 0x8824
MAX_TEXTURE_IMAGE_UNITS = 0x8872
MAX_TEXTURE_SIZE = 0x0D33
MAX_VIEWPORT_DIMS = 0x0D3A
NEAREST = 0x2600
OUT_OF_MEMORY = 0x0505
R32F = 0x822E
R32UI = 0x8236
RED = 0x1903
RED_INTEGER = 0x8D94
RENDERER = 0x1F01
RG32UI = 0x823C
RG_INTEGER = 0x8228
RGBA = 0x1908
RGBA8 = 0x8058
RGBA16F = 0x881A
RGBA32F = 0x8814
RGBA_INTEGER = 0x8D99
SCISSOR_TEST = 0x0C11
STATIC_DRAW = 0x88E4
TEXTURE0 = 0x84C0
TEXTURE_2D = 0x0DE1
TEXTURE_MAG_FILTER = 0x2800
TEXTURE_MIN_FILTER = 0x2801
TEXTURE_WRAP_S = 0x2802
TEXTURE_WRAP_T = 0x2803
TRIANGLE_STRIP = 0x0005
UNSIGNED_BYTE = 0x1401
UNSIGNED_INT = 0x1405
VERSION = 0x1F02
VERTEX_SHADER = 0x8B31


def bind(address: int, signature: str) -> Callable[..., Any]:
    """The C function at an address. `signature` is as in `_SIGNATURES`."""
    prototype = getattr(ctypes, "WINFUNCTYPE", ctypes.CFUNCTYPE)
    result, *arguments = (_TYPES[letter] for letter in signature)
    return prototype(result, *filter(None, arguments))(address)


def address_in(library: Any, name: str) -> int | None:
    """The address of a library's function, if it has one of that name."""
    return ctypes.cast(getattr(library, name, 0), c_void_p).value


class Functions:
    """`gl.Flush()` is glFlush. Each is looked up at its first use."""

    def __init__(self, address_of: Callable[[str], int | None]) -> None:
        self._address_of = address_of
        #: For a call that this context has only through an extension, the ending of its name there.
        self.suffixes: dict[str, str] = {}
        self.live: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        address = self._address_of(f"gl{name}{self.suffixes.get(name, '')}")
        if not address:
            raise BackendError(f"the driver has no gl{name}")
        function = self.__dict__[name] = bind(address, _SIGNATURES[name])
        return function

    def integer(self, name: int) -> int:
        """A limit, or the lesser of a pair. It is 0 if the context does not know it."""
        values = (c_int * 2)(0, 2**31 - 1)
        self.GetIntegerv(name, values)
        return int(min(values))

    def generate(self, kind: str) -> int:
        """A new name among "Textures", "Buffers" and so on."""
        name = c_uint()
        getattr(self, f"Gen{kind}")(1, ctypes.byref(name))
        self.live[kind] += 1
        return name.value

    def delete(self, kind: str, name: int) -> None:
        getattr(self, f"Delete{kind}")(1, ctypes.byref(c_uint(name)))
        self.live[kind] -= 1
