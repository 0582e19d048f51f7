"""Where the bytes of a model's large tensors lie: in memory, or in files beside the model."""

import contextlib
import hashlib
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from onnx import TensorProto

from glinfer._frontend.files import HEAD_BYTES, ModelSource, identify, name_of
from glinfer.errors import ModelError

#: A stretch of bytes, by its location, offset and size.
Piece = tuple[str, int, int]

#: Each map holds a file descriptor, so the rest of a model with a file for each tensor is read into memory.
_MAX_MAPPED_FILES = 64
_MAX_LINKS = 40
#: Pickles hold digests that are made of chunks of this size, so it cannot change.
_HASHED_AT_ONCE = 1 << 22


class Storage:
    """The weights of one model. `folder` and `file_name` are its path's, or None if it did not come from a file.

    A pickle has the weights that are held in memory, and only the digests of those in files.
    """

    def __init__(self, folder: Path | None, held: dict[str, bytes] | None = None, file_name: str | None = None) -> None:
        self._folder, self._file_name = folder, file_name
        self._held = held or {}
        self._files: dict[str, _File] = {}
        self._digests: dict[Piece, bytes] = {}
        #: What reads each piece that was located so far.
        self.pieces: dict[Piece, Callable[[], memoryview]] = {}

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        if not isinstance(source, str | os.PathLike):
            return cls(None)
        path = Path(name_of(source)).absolute()
        return cls(path.parent, file_name=path.name)

    def __reduce__(self) -> tuple[Any, ...]:
        external = [piece for piece in list(self.pieces) if piece[0] not in self._held]
        return Storage, (self._folder, self._held), self._digests_of(external) or None

    def __setstate__(self, digests: dict[Piece, bytes]) -> None:
        """Check that the files have the bytes that the pickled session had. Where links lead then does not matter."""
        try:
            for piece in digests:
                self._locate_in_file(piece, confined=False)
            for piece, digest in self._digests_of(list(digests)).items():
                if digest != digests[piece]:
                    path = self._files[piece[0]].path
                    raise ModelError(f"its external data, {path}, has changed since the original session was opened")
        except (ModelError, OSError) as error:
            raise ModelError(f"cannot open the pickled session: {error}") from error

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
        return self._locate_in_file((location, offset, size), confined=True)

    def digest(self) -> str:
        """A hash of all the pieces that have been located so far. Each is read only once."""
        return hashlib.sha256(repr(sorted(self._digests_of(list(self.pieces)).items())).encode()).hexdigest()

    def _digests_of(self, pieces: Sequence[Piece]) -> dict[Piece, bytes]:
        if new := {piece: b"" for piece in pieces if piece not in self._digests}:
            chunks = [(piece, start) for piece in new for start in range(0, piece[2] or 1, _HASHED_AT_ONCE)]
            views = (self.pieces[piece]()[start : start + _HASHED_AT_ONCE] for piece, start in chunks)
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                for (piece, _), hashed in zip(chunks, pool.map(hashlib.sha256, views), strict=True):
                    new[piece] += hashed.digest()
            self._digests.update(new)
        return {piece: self._digests[piece] for piece in pieces}

    def _locate_in_file(self, piece: Piece, *, confined: bool) -> Callable[[], memoryview]:
        location, offset, size = piece
        if location not in self._files:
            path = self._path_of(location, confined=confined)
            self._files[location] = _File(path, mapped=len(self._files) < _MAX_MAPPED_FILES)
        file = self._files[location]
        if offset + size > len(file.data):
            what = identify(file.data[:HEAD_BYTES]) if len(file.data) < HEAD_BYTES else None
            raise ModelError(
                f"its external data ends at byte {offset + size:,} of {file.path}, "
                f"which has {len(file.data):,}: the file is {what or 'truncated'}"
            )
        return self.pieces.setdefault(piece, lambda: file.view()[offset : offset + size])

    def _path_of(self, location: str, *, confined: bool) -> Path:
        if self._folder is None:
            raise ModelError(f"its data is in the external file {location!r}, so open the model by its path")
        relative = PureWindowsPath(location)  # takes both kinds of slash, and knows drives
        if relative.anchor or os.path.normpath(relative.as_posix()).split(os.sep)[0] == os.pardir:
            raise ModelError(f"the path to its external data, {location!r}, leaves the model's folder")
        path = self._folder.joinpath(*relative.parts)
        real = _resolved(path)
        if confined and not any(real.is_relative_to(_resolved(root)) for root in _roots(self._folder, self._file_name)):
            raise ModelError(f"its external data, {location!r}, is a link that leaves the model's folder")
        if not real.is_file():
            raise ModelError(f"its external data is missing: there is no file {path}")
        return path


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links, before Python 3.13


def _roots(folder: Path, file_name: str | None) -> Iterator[Path]:
    """The folders that external data may lie in: the model's, as given and as resolved, and its cache's blobs."""
    yield folder
    yield from _blobs(folder)
    if file_name is not None:
        path = folder / file_name
        yield _resolved(path).parent
        for _ in range(_MAX_LINKS):  # any link on the way may be the one in a snapshot
            yield from _blobs(_resolved(path.parent))
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()


def _blobs(folder: Path) -> list[Path]:
    """The folders that the files of a Hugging Face snapshot are links into, if `folder` is within one."""
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    return [home / "blobs" for repository in repositories for home in (repository, repository.parent)]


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
