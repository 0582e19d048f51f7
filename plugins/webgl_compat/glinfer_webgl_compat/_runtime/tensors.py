"""Results that stay on the device."""

import math
import weakref

from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array
from glinfer_webgl_compat._compile.copies import reflowed_copy
from glinfer_webgl_compat._program import Transfer
from glinfer_webgl_compat._runtime.contexts import Context
from glinfer_webgl_compat._runtime.driver import GLTexture
from glinfer_webgl_compat._texels import elements_of


class TextureTensor(DeviceTensor):
    """A copy of an output, in a texture of its own. It may outlive its session."""

    def __init__(
        self, context: Context, output: Transfer, shape: tuple[int, ...], source: GLTexture, rows: int
    ) -> None:
        self.shape, self.dtype = shape, output.dtype
        self._context, self._lanes = context, output.lanes
        driver = context.driver
        self._texture = texture = driver.texture(output.format, output.width, rows, "an output kept on the device")
        weakref.finalize(self, context.worker.post, lambda: driver.delete_texture(texture)).atexit = False
        framebuffer = driver.framebuffer([texture], "an output kept on the device")
        try:
            sizes = [output.width, output.width, output.width * rows]
            driver.draw_once(reflowed_copy(driver.glsl, output.format, 1), [source], sizes, (0, 0, output.width, rows))
        finally:
            driver.gl.delete("Framebuffers", framebuffer)

    def numpy(self) -> Array:
        return self._context.call(self._read)

    def can_feed(self, context: Context, wanted: Transfer) -> bool:
        """Whether `feed` can put it in an input's texture."""
        formats = {self._texture.format, wanted.format}
        alike = len(formats) == 1 or formats == {"r32f", "rgba32f"}
        return context is self._context and alike and self._lanes <= wanted.lanes and len(wanted.textures) == 1

    def feed(self, wanted: Transfer, rows: int) -> None:
        """Copy it to the bound framebuffer."""
        driver, texture = self._context.driver, self._texture
        source = reflowed_copy(driver.glsl, texture.format, wanted.lanes // self._lanes)
        sizes = [texture.width, wanted.width, texture.width * texture.height]
        driver.draw_once(source, [texture], sizes, (0, 0, wanted.width, rows))

    def _read(self) -> Array:
        driver, texture = self._context.driver, self._texture
        framebuffer = driver.framebuffer([texture], "reading a tensor")
        pixels = driver.read(texture.format, texture.width, texture.height)
        driver.gl.delete("Framebuffers", framebuffer)
        driver.check("reading a tensor")
        return elements_of(pixels, texture.format, self._lanes, math.prod(self.shape), self.dtype).reshape(self.shape)
