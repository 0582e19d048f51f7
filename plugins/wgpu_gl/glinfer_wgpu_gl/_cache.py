"""Files kept between runs. Any of them may be missing, damaged or being replaced: it is then made again."""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

from glinfer.backend import DeviceInfo

_MAX_FILES, _MAX_BYTES = 4096, 1 << 28


def _folder(subject: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "glinfer")
    return Path(os.environ.get("GLINFER_CACHE_DIR") or default, subject)


def enable_nvidias_cache() -> None:
    """Call before a driver loads. Even from a program's binary, NVIDIA's compiles anew unless its own cache has it.

    For root, as in most containers, that cache is off until it is given a folder.
    """
    if sys.platform == "linux" and os.geteuid() == 0 and "__GL_SHADER_DISK_CACHE_PATH" not in os.environ:
        with contextlib.suppress(OSError):
            _folder("nvidia").mkdir(parents=True, exist_ok=True)
            os.environ["__GL_SHADER_DISK_CACHE_PATH"] = str(_folder("nvidia"))


class DiskCache:
    """Bytes by key, for one driver on one device. Entries under other `settings` are kept apart."""

    def __init__(self, info: DeviceInfo, subject: str, settings: str = "") -> None:
        self.folder = _folder(subject)
        self._device = f"{info.backend}\n{info.name}\n{info.driver}\n{settings}"

    def read(self, key: str) -> bytes | None:
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None

    def write(self, entries: dict[str, bytes]) -> bool:
        """False if the disk is full or read-only."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for key, data in entries.items():
                with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                    file.write(hashlib.sha256(data).digest() + data)
                os.replace(file.name, self._path(key))
        except OSError:
            return False
        with contextlib.suppress(OSError):  # another process may be pruning too
            self._prune()
        return True

    def _prune(self) -> None:
        files = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(self.folder))
        if len(files) > _MAX_FILES or sum(size for _, size, _ in files) > _MAX_BYTES:
            for _, _, path in files[: len(files) // 4 + 1]:
                os.unlink(path)

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256((self._device + key).encode()).hexdigest()
