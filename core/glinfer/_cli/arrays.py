"""Reads and writes .npy and .npz files, never by pickle."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array
from glinfer.errors import InputError

_SIGNATURES = (np.lib.format.MAGIC_PREFIX, b"PK")


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Each argument is NAME=FILE.npy, an .npz of named inputs, or an .npy if `names` has only one."""
    feeds: dict[str, Array] = {}
    for argument in arguments:
        name, path = _split(argument, names)
        loaded = _load(path)
        if not isinstance(loaded, dict):
            if name is None and len(names) != 1:
                raise InputError(f"say which of the inputs {list(names)} is in {path}, as NAME={path}")
            loaded = {names[0] if name is None else name: loaded}
        elif name is not None:
            if name not in loaded and len(loaded) != 1:
                raise InputError(f"{path} has no array {name!r}, only {list(loaded)}")
            loaded = {name: loaded[name if name in loaded else next(iter(loaded))]}
        if twice := sorted(feeds.keys() & loaded.keys()):
            raise InputError(f"the input {twice[0]!r} is given twice")
        feeds |= loaded
    return feeds


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Both a name and a path may hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument[len(name) + 1 :])
    name, equals, path = argument.partition("=")
    return (name, Path(path)) if equals and not Path(argument).exists() else (None, Path(argument))


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_SIGNATURES):
                raise ValueError("it is not a .npy or .npz file")
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # a damaged header or archive raises errors of many kinds
        cause = "it holds Python objects, which are never unpickled" if "allow_pickle" in str(error) else error
        raise InputError(f"cannot read {path}: {cause}") from None


def flatten(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """The outputs as arrays. The items of a sequence or a map are named NAME/KEY, and an empty optional is left out."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from flatten({f"{name}/{key}": item for key, item in items})
        elif value is not None:
            yield name, np.asarray(value)


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix == ".npy":
        if len(arrays) != 1:
            raise InputError(f"{path} can hold one of {list(arrays)}: choose it with --only, or write an .npz")
        np.save(path, _storable(*arrays.values()), allow_pickle=False)
        return
    # numpy.savez takes names as keywords, and so cannot write one that is also its own, such as "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)


def _storable(array: Array) -> Array:
    """The same values in a type that the format has."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    return array if array.dtype == dtypes.FLOAT16 else array.astype(dtypes.compute_type(array.dtype), copy=False)
