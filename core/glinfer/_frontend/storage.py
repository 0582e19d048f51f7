"""Where the bytes of a model's large tensors lie: in memory, or in files beside the model."""

import contextlib
import mmap
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from onnx import TensorProto

from glinfer._frontend.files import HEAD_BYTES, identify
from glinfer.errors import ModelError

#: Each map holds a file descriptor, so the rest of a model with a file for each tensor is read into memory.
_MAX_MAPPED_FILES = 64


class Storage:
    """`folder` is the model's, or None for a model that did not come from a file."""

    def __init__(self, folder: Path | None, held: dict[str, bytes] | None = None) -> None:
        self._folder = folder
        self._held = held or {}
        self._files: dict[str, _File] = {}
        #: What reads each stretch of bytes that was located so far, by its location, offset and size.
        self.pieces: dict[tuple[str, int, int], Callable[[], memoryview]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._folder, self._held)

    def hold(self, data: bytes, stand_in: TensorProto) -> None:
        """Keep a tensor's bytes, and make `stand_in` refer to them.

        Protobuf copies a field on each access, and frees nothing until the last of a model's messages is gone.
        """
        location = f"#{len(self._held)}"
        self._held[location] = data
        stand_in.data_location = TensorProto.EXTERNAL
        stand_in.external_data.add(key="location", value=location)

    def locate(self, tensor: TensorProto, size: int) -> Callable[[], memoryview]:
        """Check that `size` bytes of external data are there, and give a function that reads them."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if (held := self._held.get(location)) is not None:
            if len(held) != size:
                raise ModelError(f"its shape needs {size:,} bytes, but it has {len(held):,}")
            return self.pieces.setdefault((location, 0, size), lambda: memoryview(held))
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        if offset < 0 or length != size:
            raise ModelError(f"its shape needs {size:,} bytes, but its external data is {length:,} at {offset:,}")
        if location not in self._files:
            self._files[location] = _File(self._path_of(location), mapped=len(self._files) < _MAX_MAPPED_FILES)
        file = self._files[location]
        if offset + size > len(file.data):
            what = identify(file.data[:HEAD_BYTES]) if len(file.data) < HEAD_BYTES else None
            raise ModelError(
                f"its external data ends at byte {offset + size:,} of {file.path}, "
                f"which has {len(file.data):,}: the file is {what or 'truncated'}"
            )
        return self.pieces.setdefault((location, offset, size), lambda: file.view()[offset : offset + size])

    def _path_of(self, location: str) -> Path:
        if self._folder is None:
            raise ModelError(f"its data is in the external file {location!r}, so open the model by its path")
        relative = PureWindowsPath(location)  # takes both kinds of slash, and knows drives
        if relative.anchor or os.path.normpath(relative.as_posix()).split(os.sep)[0] == os.pardir:
            raise ModelError(f"the path to its external data, {location!r}, leaves the model's folder")
        path = self._folder.joinpath(*relative.parts)
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(os.path.realpath(root)) for root in _roots(self._folder)):
            raise ModelError(f"its external data, {location!r}, is a link that leaves the model's folder")
        if not real.is_file():
            raise ModelError(f"its external data is missing: there is no file {path}")
        return path


def _roots(folder: Path) -> list[Path]:
    """The folders that external data may lie in. A Hugging Face snapshot is links into the cache's blobs."""
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    return [folder, *(home / "blobs" for repository in repositories for home in (repository, repository.parent))]


class _File:
    def __init__(self, path: Path, *, mapped: bool) -> None:
        self.path = path
        with path.open("rb") as file:
            self._status = os.fstat(file.fileno())
            mapped = mapped and self._status.st_size > 0
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read()

    def view(self) -> memoryview:
        # A map outlives its file's removal, but shows what is written to it.
        with contextlib.suppress(FileNotFoundError):
            now, then = self.path.stat(), self._status
            if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise ModelError(f"{self.path} has changed since the session was opened")
        return memoryview(self.data)
