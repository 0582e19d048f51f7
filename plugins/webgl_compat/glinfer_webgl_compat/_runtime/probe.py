"""Finds what a context can do by trying it, since lists of extensions promise both too much and too little."""

import contextlib
import ctypes

import numpy as np

from glinfer.errors import BackendError, DeviceLostError
from glinfer_webgl_compat._compile.es100 import new_shader
from glinfer_webgl_compat._program import Format
from glinfer_webgl_compat._runtime import gl as GL
from glinfer_webgl_compat._runtime.driver import Driver, GLTexture
from glinfer_webgl_compat._target import Capabilities
from glinfer_webgl_compat._texels import CHANNELS

#: For each format, a texel that no narrower one holds.
_TEXELS: dict[Format, tuple[float, ...]] = {
    "rgba32f": (1 + 2**-20, -3e30, 1e-30, 70000.5),
    "rgba16f": (1 + 2**-9, -300.0, 2**-10, 2.0),
}
_MAX_TARGETS = 8


def probe(driver: Driver) -> Capabilities:
    gl = driver.gl
    index_bits = 31
    if driver.glsl == 1:
        if _precision(driver, GL.HIGH_FLOAT)[1] < 23:
            raise BackendError(f"{driver.renderer} has no 32-bit floats in fragment shaders")
        index_bits = 31 if _precision(driver, GL.HIGH_INT)[0] >= 30 else 24
    reported = min(gl.integer(GL.MAX_DRAW_BUFFERS), gl.integer(GL.MAX_COLOR_ATTACHMENTS), _MAX_TARGETS)
    gl.GetError()  # a context with one render target does not know those two limits
    float_targets, half_targets = _works(driver, "rgba32f", 1), _works(driver, "rgba16f", 1)
    # A device may also limit the bits of a pixel: under Metal, ANGLE can report 8 targets and accept 4 of float32.
    widest: Format = "rgba32f" if float_targets else "rgba16f"
    targets = next((count for count in range(reported, 1, -1) if _works(driver, widest, count)), 1)
    return Capabilities(
        driver.glsl,
        max_texture_size=driver.max_side,
        samplers=gl.integer(GL.MAX_TEXTURE_IMAGE_UNITS),
        render_targets=targets,
        float_textures=_works(driver, "rgba32f", 0),
        float_targets=float_targets,
        half_textures=_works(driver, "rgba16f", 0),
        half_targets=half_targets,
        index_bits=index_bits,
    )


def _precision(driver: Driver, kind: int) -> tuple[int, int]:
    """The bits of a type's range, and those of its mantissa."""
    extremes, mantissa = (ctypes.c_int * 2)(), ctypes.c_int()
    driver.gl.GetShaderPrecisionFormat(GL.FRAGMENT_SHADER, kind, extremes, ctypes.byref(mantissa))
    return int(min(extremes)), mantissa.value


def _works(driver: Driver, format: Format, targets: int) -> bool:
    """Whether a texel survives being uploaded and, unless `targets` is 0, being drawn to so many textures at once."""
    texel = np.array([[_TEXELS[format]]], CHANNELS[format][0])
    with contextlib.ExitStack() as cleanup:

        def made(texture: GLTexture) -> GLTexture:
            cleanup.callback(driver.delete_texture, texture)
            return texture

        def bind(textures: list[GLTexture]) -> None:
            cleanup.callback(driver.gl.delete, "Framebuffers", driver.framebuffer(textures, "a probe"))

        try:
            source = made(driver.texture(format, 1, 1, "a probe", texel))
            if targets:
                copies = [made(driver.texture(format, 1, 1, "a probe")) for _ in range(targets)]
                bind(copies)
                driver.draw_once(_copy_shader(driver, targets), [source], [], (0, 0, 1, 1))
                source = copies[-1]
                if format == "rgba32f":
                    bind([source])
                    pixels = driver.read(format, 1, 1)
                    driver.check("probing")
                    return bool((pixels == texel).all())
            bind([made(driver.texture("rgba8", 1, 1, "a probe"))])
            driver.draw_once(_copy_shader(driver, 1, _TEXELS[format]), [source], [], (0, 0, 1, 1))
            pixels = driver.read("rgba8", 1, 1)
            driver.check("probing")
        except DeviceLostError:
            raise
        except BackendError:
            return False
    return bool((pixels == 255).all())


def _copy_shader(driver: Driver, targets: int, expected: tuple[float, ...] | None = None) -> str:
    """Copies a texture of one texel, or writes 1 in each channel that has the expected value."""
    shader = new_shader(driver.glsl, {})
    shader.line(f"{shader.glsl.varying_frag} vec2 place;")
    with shader.block("void main()"):
        texel = f"{shader.glsl.texture2d}(texture{shader.sampler(0, False)}, place)"
        shader.write([texel if expected is None else f"vec4(equal({texel}, vec4{expected}))"] * targets)
    return shader.source(["probe"])
