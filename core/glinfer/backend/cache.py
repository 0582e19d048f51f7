"""Files kept between runs. Any of them may be missing, damaged or being replaced: it is then made again."""

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from glinfer.backend.device import DeviceInfo

_Result = TypeVar("_Result")
_MAX_FILES, _MAX_BYTES = 4096, 1 << 28
_RETRY_SECONDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)


def cache_folder(subject: str) -> Path:
    """The folder for one subject, under GLINFER_CACHE_DIR or the user's cache folder. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "glinfer")
    return Path(os.environ.get("GLINFER_CACHE_DIR") or default, subject)


class DiskCache:
    """Bytes by key, for one driver on one device. Entries have checksums, and the oldest go when it is full."""

    def __init__(self, info: DeviceInfo, subject: str) -> None:
        self.folder = cache_folder(subject)
        self._device = f"{info.backend}\n{info.name}\n{info.driver}\n"

    def read(self, key: str) -> bytes | None:
        """An entry, or None if it is missing or damaged."""
        try:
            data = _patiently(self._path(key).read_bytes)
        except OSError:
            return None
        return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None

    def write(self, entries: Mapping[str, bytes]) -> bool:
        """Store entries, each of them whole or not at all. Returns False if the disk is full or read-only."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for key, data in entries.items():
                self._replace(self._path(key), hashlib.sha256(data).digest() + data)
        except OSError:
            return False
        with contextlib.suppress(OSError):  # another process may be pruning too
            self._prune()
        return True

    def _replace(self, path: Path, data: bytes) -> None:
        # Not `tempfile`, which on Windows retries for ever in a folder that it may not write to.
        staged = self.folder / uuid.uuid4().hex
        try:
            staged.touch(0o600)  # a plan holds small weights
            staged.write_bytes(data)
            _patiently(lambda: staged.replace(path))
        finally:
            staged.unlink(missing_ok=True)

    def _prune(self) -> None:
        files = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(self.folder))
        if len(files) > _MAX_FILES or sum(size for _, size, _ in files) > _MAX_BYTES:
            for _, _, path in files[: len(files) // 4 + 1]:
                os.unlink(path)

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256((self._device + key).encode()).hexdigest()


def _patiently(access: Callable[[], _Result]) -> _Result:
    """Retry an access. Windows refuses to open a file that is being replaced, and to replace one that is open."""
    for seconds in _RETRY_SECONDS if os.name == "nt" else ():
        with contextlib.suppress(PermissionError):
            return access()
        time.sleep(seconds)
    return access()
