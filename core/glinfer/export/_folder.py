"""Writes an export into a folder, where it replaces nothing but the untouched files of an earlier export."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path

from glinfer.errors import InputError

#: Version 2 has several targets and files of weights. A page that was written for version 1 runs on it.
FORMAT_VERSION = 2

_MANIFEST = "export.json"
_PAGE = "index.html"
_WEIGHTS = re.compile(r"weights[.\w-]*\.bin")
_log = logging.getLogger("glinfer")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Give the paths that were written. The user's own page is kept, and any other file in the way is an error.

    An earlier export's files of weights are deleted if this one has none of that name.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    earlier = _earlier_digests(folder / _MANIFEST)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    foreign = [name for name in files if not _is_replaceable(folder / name, [digests[name], earlier.get(name)])]
    if blocking := [str(folder / name) for name in foreign if name != _PAGE]:
        raise InputError(f"{' and '.join(blocking)} would be lost, as glinfer did not write it so: move it away first")
    if foreign:
        _log.warning("%s is your own, and was left as it is", folder / _PAGE)
    written = [name for name in files if name not in foreign]
    manifest = {"generator": "glinfer", "format": FORMAT_VERSION, "sha256": {name: digests[name] for name in written}}
    contents = {name: files[name] for name in written} | {_MANIFEST: f"{json.dumps(manifest, indent=2)}\n".encode()}
    folder.mkdir(parents=True, exist_ok=True)
    # All is written before anything is replaced, so that a full disk leaves the earlier export working.
    # Not in a temporary directory: on Windows, files moved out of one stay readable by their owner alone.
    staged = {name: folder / f".{uuid.uuid4().hex}" for name in contents}
    try:
        for name, path in staged.items():
            path.write_bytes(contents[name])
        for name, path in staged.items():
            path.replace(folder / name)
    finally:
        for path in staged.values():
            path.unlink(missing_ok=True)
    for name in earlier.keys() - files.keys():
        if _WEIGHTS.fullmatch(name) and _is_replaceable(folder / name, [earlier[name]]):
            (folder / name).unlink(missing_ok=True)
    return [folder / name for name in written]


def _earlier_digests(path: Path) -> dict[str, str]:
    if not os.path.lexists(path):
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["generator"] == "glinfer":
            return dict(manifest["sha256"])
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} would be lost, as glinfer did not write it: move it away first")


def _is_replaceable(path: Path, digests: list[str | None]) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() in digests
