"""The textures that one session holds."""

from collections import Counter

from glinfer.dtypes import Array
from glinfer_webgl_compat._program import Format, Texture
from glinfer_webgl_compat._runtime.driver import Driver, GLTexture
from glinfer_webgl_compat._texels import packed_weights


class Memory:
    """Counts bytes, and lets a session's plans share their weights."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.held = self.peak = 0
        self._weights: dict[str, GLTexture] = {}
        self._users: Counter[str] = Counter()

    def allocate(self, format: Format, width: int, height: int, purpose: str, texels: Array | None = None) -> GLTexture:
        texture = self.driver.texture(format, width, height, purpose, texels)
        self.held += texture.nbytes
        self.peak = max(self.peak, self.held)
        return texture

    def free(self, texture: GLTexture) -> None:
        self.held -= texture.nbytes
        self.driver.delete_texture(texture)

    def acquire_weights(self, wanted: Texture, purpose: str) -> GLTexture:
        if wanted.key not in self._weights:
            texels = packed_weights(wanted)
            self._weights[wanted.key] = self.allocate(wanted.format, wanted.width, len(texels), purpose, texels)
        self._users[wanted.key] += 1
        return self._weights[wanted.key]

    def release_weights(self, key: str) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self.free(self._weights.pop(key))
