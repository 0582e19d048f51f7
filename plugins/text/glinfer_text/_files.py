"""Finds a model's ONNX file and the files that go with it, in a folder or in a Hugging Face repository."""

from __future__ import annotations

import json
import logging
import mmap
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from onnx import StringStringEntryProto

from glinfer.errors import InputError, ModelError

_log = logging.getLogger("glinfer.text")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DEFAULTS = ("model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx")
_COMPANIONS = (
    "config.json", "generation_config.json", "genai_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_MAX_DEPTH = 3
#: Fetches the files of these names, and gives the folder that they are in.
Fetch = Callable[[Sequence[str]], Path]


@dataclass(frozen=True)
class ModelFiles:
    """`name` is what the user called the model. `companions` maps file names, such as config.json, to their paths."""

    name: str
    onnx: Path
    companions: dict[str, Path]

    def text(self, name: str) -> str | None:
        return _read_text(self.companions[name]) if name in self.companions else None

    def json(self, name: str) -> dict[str, Any]:
        """A file's JSON object, which is empty if there is no such file."""
        return _read_json(self.companions[name]) if name in self.companions else {}


def find_files(model: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> ModelFiles:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a folder or the name of a repository, not {type(model).__name__}")
    name, path = os.fspath(model), Path(os.path.abspath(os.path.expanduser(model)))
    if path.is_file():
        if file is not None:
            raise InputError(f"{name} is a file already: give its folder to choose another")
        root = path.parent.parent if path.parent.name == "onnx" else path.parent
        chosen = path.relative_to(root).as_posix()
        return _gather(name, chosen, [x for x in _candidates(chosen) if (root / x).is_file()], lambda _: root)
    fetch: Fetch
    if path.is_dir():
        names, fetch = _names_in(path), lambda _: path
    elif isinstance(model, str) and _REPOSITORY.fullmatch(name) and not name.endswith(".onnx"):
        names, fetch = _open_repository(name)
    else:
        raise ModelError(f"there is no folder or file {name}, and a Hugging Face repository is named as OWNER/NAME")
    files = _gather(name, chosen := _choose(name, file, names, fetch), names, fetch)
    if not path.is_dir():
        fetch(_external_data(files.onnx, chosen, names))
    return files


def _candidates(chosen: str) -> list[str]:
    """Where an ONNX file's companions may be, the nearest last."""
    return [str(folder / name) for folder in reversed(PurePosixPath(chosen).parents) for name in _COMPANIONS]


def _gather(model: str, chosen: str, names: Collection[str], fetch: Fetch) -> ModelFiles:
    nearest = {PurePosixPath(name).name: name for name in _candidates(chosen) if name in names}
    root = fetch([chosen, *nearest.values()])
    return ModelFiles(model, root / chosen, {name: root / place for name, place in nearest.items()})


def _choose(model: str, file: str | os.PathLike[str] | None, names: Sequence[str], fetch: Fetch) -> str:
    graphs = [name for name in names if name.endswith((".onnx", ".ort"))]
    if not graphs:
        raise ModelError(f"{model} has no ONNX file: export it, as with `optimum-cli export onnx -m {model} FOLDER`")
    listed = ", ".join(graphs)
    if file is not None:
        wanted = PurePosixPath(os.fspath(file).replace("\\", "/")).as_posix()
        matching = [wanted] if wanted in graphs else [name for name in graphs if name.endswith(f"/{wanted}")]
        if len(matching) != 1:
            raise InputError(f"{model} has {'more than one' if matching else 'no'} {wanted}: choose one of {listed}")
        return matching[0]
    preferred: list[Any] = [*_DEFAULTS, *(graphs if len(graphs) == 1 else ())]
    if "genai_config.json" in names:
        genai = _read_json(fetch(["genai_config.json"]) / "genai_config.json")
        preferred.insert(0, section(genai, "model", "decoder").get("filename"))
    if chosen := next((name for name in preferred if name in graphs), None):
        return str(chosen)
    raise InputError(f"{model} has several ONNX files, so choose one with --file (file= in Python): {listed}")


def _names_in(folder: Path) -> list[str]:
    names = []
    for place, folders, files in os.walk(folder, followlinks=True):
        is_deep = len(Path(place).relative_to(folder).parts) == _MAX_DEPTH
        folders[:] = [name for name in folders if not (is_deep or name.startswith("."))]
        names += [Path(place, name).relative_to(folder).as_posix() for name in files if not name.startswith(".")]
    return sorted(names)


def _open_repository(repository: str) -> tuple[list[str], Fetch]:
    """A repository's file names and a way to fetch them. If the hub cannot be reached, its cache stands in."""
    import huggingface_hub as hub
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[misc]
        def display(self, *_: object, **__: object) -> None:
            _log.info("%s", self)

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            settings.pop("name", None)  # the hub's own bars take it
            super().__init__(*arguments, **settings | {"leave": False, "disable": False, "ncols": 72})

    def fetch(names: Sequence[str]) -> Path:
        patterns = [re.sub(r"[*?\[]", r"[\g<0>]", name) for name in names]
        try:
            return Path(hub.snapshot_download(repository, allow_patterns=patterns, tqdm_class=Progress))
        except Exception as error:
            raise ModelError(f"cannot download {', '.join(names)} of {repository}: {error}") from error

    _log.info("looking up %s", repository)
    try:
        return sorted(hub.list_repo_files(repository)), fetch
    except Exception as error:  # the hub's errors have no common base, and differ with its HTTP library
        try:
            cached = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
        except Exception:
            raise ModelError(f"there is no folder {repository}, and Hugging Face does not give it: {error}") from error
        return _names_in(cached), lambda _: cached


def _external_data(path: Path, chosen: str, names: Sequence[str]) -> list[str]:
    """The files that an ONNX file refers to. A search finds them, since parsing would copy up to 2 GB of weights."""
    folder = chosen[: chosen.rfind("/") + 1]
    references = {
        StringStringEntryProto(key="location", value=name.removeprefix(folder)).SerializeToString(): name
        for name in names
        if name.startswith(folder)
    }
    if not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return sorted({references[found] for found in re.findall(b"|".join(map(re.escape, references)), data)})


def section(settings: Any, *keys: str) -> dict[str, Any]:
    """A nested JSON object, which is empty if it is not there."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer: fetch the real file with `git lfs pull`")
    return text


def _read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(_read_text(path))
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return settings
