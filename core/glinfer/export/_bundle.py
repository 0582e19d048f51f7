"""Turns a model into the files of an export: the shared runtime in web/, each target's executor, and the plan."""

import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from glinfer._session import InferenceSession
from glinfer.aot import compile_model
from glinfer.backend import ProgramDevice
from glinfer.errors import InputError, UnsupportedError
from glinfer.export._folder import FORMAT_VERSION
from glinfer.export._instructions import Instructions
from glinfer.export._interface import cut_at, declare, input_types
from glinfer.export._store import Store, checksum
from glinfer.export._targets import ExportTarget, linked, type_name
from glinfer.program import CompiledModel, TensorType

_RUNTIME = [f"web/{name}.mjs" for name in ("values", "interpreter", "pictures", "feeds", "weights", "load")]
_log = logging.getLogger("glinfer")


@dataclass(frozen=True)
class Request:
    """What to export. A page takes the first of `targets` that it can run."""

    model: Path
    targets: Sequence[ExportTarget]
    shapes: Mapping[str, tuple[int, ...]]
    sizes: Mapping[str, tuple[int, int]]
    #: The values to cut the graph at. With none, it is whole.
    only: Sequence[str]
    limits: Mapping[str, int]
    precision: str


def bundle(request: Request) -> dict[str, bytes]:
    """The contents of an export's files, by name."""
    known = list(dict.fromkeys(name for target in request.targets for name in target.limits))
    if unknown := [name for name in request.limits if name not in known]:
        raise InputError(f"there is no limit {unknown[0]!r}: choose from {', '.join(known)}")
    cut = functools.partial(cut_at, request.only) if request.only else None
    with InferenceSession(request.model, "numpy", transform=cut) as session:
        inputs, sizes = input_types(session, request.shapes, request.sizes)
    if fixed := [target.name for target in request.targets if sizes and not target.has_free_sizes]:
        raise InputError(f"{fixed[0]} has only fixed sizes: give --shape, or choose another target")

    def compile(device: ProgramDevice) -> CompiledModel:
        _log.debug("planning for %s", device.describe())
        return compile_model(request.model, device, inputs, sizes, precision=request.precision, transform=cut)

    store, targets = Store(), []
    weights: dict[str, bytes] = {}
    for target in request.targets:
        limits = {name: value for name, value in request.limits.items() if name in target.limits}
        try:
            variants = list(target.variants(compile, limits, request.precision))
        except UnsupportedError as error:
            raise UnsupportedError(f"the model cannot be exported to {target.name}: {error}") from error
        described = [_variant(model, target, store) | {"needs": needs} for model, needs in variants]
        # The last resort keeps the plain name, which a page written for one target may know.
        stem = "weights" if target is request.targets[-1] else f"weights.{target.name}"
        listed = []
        for number, (start, data) in enumerate(sorted(store._take_files(target.file_bytes))):
            name = f"{stem}.{number}.bin" if number else f"{stem}.bin"
            weights[name] = data
            listed.append({"name": name, "start": start, "bytes": len(data), "checksum": checksum(data)})
        targets.append({"name": target.name, "files": listed, "variants": described})
    compiled = variants[0].model
    plan = {
        "format": FORMAT_VERSION,
        "inputs": _signature(compiled.inputs),
        "outputs": _signature(compiled.outputs),
        "sizes": [{"name": name, "low": low, "high": high} for name, (low, high) in sizes.items()],
        "formulas": store._table,
        "shaders": list(store._shaders),
        "targets": targets,
    }
    return weights | {
        "model.mjs": _module(request.targets, list(weights), plan).encode(),
        "model.d.mts": _declarations(plan).encode(),
        "index.html": _resource("index.html").encode(),
    }


def _variant(model: CompiledModel, target: ExportTarget, store: Store) -> dict[str, Any]:
    instructions = Instructions(model, store)
    return instructions.describe() | target.describe(instructions.programs, store)


def _signature(tensors: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [{"name": name, "type": type_name(x.dtype), "dims": x.shape} for name, x in tensors.items()]


def _module(targets: Sequence[ExportTarget], weights: Sequence[str], plan: Mapping[str, Any]) -> str:
    parts = ["// An ONNX model, written by `glinfer export`. The runtime comes first, and the model's PLAN last.\n"]
    parts += [linked("glinfer.export", *_RUNTIME), "export { load };\n\nconst EXECUTORS = {};"]
    for target in targets:
        body = re.sub(r"^export default\b", "return", target.executor(), flags=re.MULTILINE)
        parts.append(f"EXECUTORS[{json.dumps(target.name)}] = (() => {{\n{body}}})();\n")
    # Spelled out, since that is how a bundler finds a file.
    urls = "".join(f"  {name}: () => new URL({name}, import.meta.url),\n" for name in map(json.dumps, weights))
    # With no "<" in it, a name cannot end a script element that the module is pasted into.
    literal = json.dumps(plan, separators=(",", ":")).replace("</", "\\u003c/").replace("<!", "\\u003c!")
    return "\n".join([*parts, f"const FILES = {{\n{urls}}};\n", f"const PLAN = {literal};\n"])


def _declarations(plan: Mapping[str, Any]) -> str:
    varies = any(not isinstance(size, int) for x in (*plan["inputs"], *plan["outputs"]) for size in x["dims"])
    return Template(_resource("model.d.mts")).substitute(
        inputs="\n".join(declare(x, is_input=True) for x in plan["inputs"]),
        outputs="\n".join(declare(y, is_input=False) for y in plan["outputs"]),
        size="(number | string | null)" if varies else "number",
        targets=" | ".join(json.dumps(target["name"]) for target in plan["targets"]),
    )


def _resource(name: str) -> str:
    return files("glinfer.export").joinpath("web", name).read_text(encoding="utf-8")
