"""Turns a model into the files of an export. `runtime.mjs` reads what is described here."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array
from glinfer.ir import Size
from glinfer_webgl_compat._compile.description import Draw, Texture, Transfer
from glinfer_webgl_compat._compile.settings import Capabilities
from glinfer_webgl_compat._export.folder import FORMAT_VERSION
from glinfer_webgl_compat._export.interface import declare, type_name
from glinfer_webgl_compat._export.recording import Call, Placeholder, RangeCheck, Recording, record

_log = logging.getLogger("glinfer")

#: More render targets are faster, so there is a variant for each common number. WebGL 2 promises 4 draw buffers,
#: but not that they may all be float32: an iPhone before the A11 accepts two.
_RENDER_TARGETS = (8, 4, 1)
_FINGERPRINT_BYTES = 32
_ALIGNMENT = 8


def bundle(
    model: Path, target: str, shapes: Mapping[str, tuple[int, ...]], limits: Mapping[str, int]
) -> dict[str, bytes]:
    """The contents of an export's files, by name."""
    best = Capabilities(glsl=1) if target == "webgl1" else Capabilities(glsl=2, index_bits=31)
    shared = _Shared()
    variants: list[dict[str, Any]] = []
    used = math.inf
    for count in _RENDER_TARGETS:
        if used <= count:  # the last variant serves this device too
            continue
        capabilities = replace(best, render_targets=count).lowered(limits)
        _log.debug("planning for %d render targets", capabilities.render_targets)
        recording = record(model, target, capabilities, shapes)
        variants.append(_Variant(recording, shared).describe())
        used = _most_targets(recording)
    weights = shared.weights()
    plan = {
        "format": FORMAT_VERSION,
        "target": target,
        "weights": {"bytes": len(weights), "fingerprint": list(weights[:_FINGERPRINT_BYTES])},
        "inputs": _signature(recording.inputs),
        "outputs": _signature(recording.outputs),
        "shaders": list(shared.shaders),
        "variants": variants,
    }
    # With no "<" in it, a name cannot end a script element that the module is pasted into.
    literal = json.dumps(plan, separators=(",", ":")).replace("</", "\\u003c/").replace("<!", "\\u003c!")
    declarations = Template(_resource("model.d.mts")).substitute(
        inputs=declare(recording.inputs, "Feed"), outputs=declare(recording.outputs, "Tensor")
    )
    return {
        "weights.bin": weights,
        "model.mjs": f"{_resource('runtime.mjs')}\nconst PLAN = {literal};\n".encode(),
        "model.d.mts": declarations.encode(),
        "index.html": _resource("index.html").encode(),
    }


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _most_targets(recording: Recording) -> int:
    calls = [action for action in recording.actions if isinstance(action, Call)]
    return max((len(draw.targets) for call in calls for draw in call.description.draws), default=1)


def _signature(tensors: Mapping[str, DeviceTensor]) -> list[dict[str, Any]]:
    return [{"name": name, "type": type_name(x.dtype), "dims": x.shape} for name, x in tensors.items()]


class _Shared:
    """The shaders and the weights, which are stored once however many variants use them."""

    def __init__(self) -> None:
        self.shaders: dict[str, int] = {}
        self._data = bytearray(_FINGERPRINT_BYTES)
        self._spans: dict[str | bytes, tuple[int, int]] = {}

    def shader(self, source: str) -> int:
        return self.shaders.setdefault(source, len(self.shaders))

    def store(self, read: Callable[[], Array], key: str | None = None) -> tuple[int, int]:
        """The offset of an array in the weights, and its number of elements."""
        if key in self._spans:
            return self._spans[key]
        array = read()
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        digest = hashlib.sha256(data).digest() + array.dtype.str.encode()
        if digest not in self._spans:
            self._spans[digest] = len(self._data), array.size
            self._data += data + bytes(-len(data) % _ALIGNMENT)
        self._spans[key or digest] = self._spans[digest]
        return self._spans[digest]

    def weights(self) -> bytes:
        """They begin with a hash of the rest, by which the runtime knows a stale file from a cache."""
        self._data[:_FINGERPRINT_BYTES] = hashlib.sha256(memoryview(self._data)[_FINGERPRINT_BYTES:]).digest()
        return bytes(self._data)


class _Variant:
    """A recording as JSON. Its values are numbered, from the model's inputs on."""

    def __init__(self, recording: Recording, shared: _Shared) -> None:
        self._recording, self._shared = recording, shared
        self._values = {tensor: number for number, tensor in enumerate(recording.inputs.values())}
        self._constants: list[dict[str, Any]] = []
        self._textures: list[dict[str, Any]] = []
        self._weight_textures: dict[str, int] = {}
        self._plans: list[dict[str, Any]] = []
        self._plan_numbers: dict[tuple[int, tuple[int, ...]], int] = {}

    def describe(self) -> dict[str, Any]:
        actions = [self._action(action) for action in self._recording.actions]
        outputs = [self._value(tensor) for tensor in self._recording.outputs.values()]
        return {
            "textures": self._textures,
            "plans": self._plans,
            "constants": self._constants,
            "actions": actions,
            "outputs": outputs,
        }

    def _value(self, tensor: Array | DeviceTensor) -> int:
        """The number of a value. Constants have the negative ones: -1 is the first."""
        if isinstance(tensor, Placeholder):
            return self._values.setdefault(tensor, len(self._values))
        array = np.asarray(tensor).astype(dtypes.compute_type(tensor.dtype))
        self._constants.append({"type": type_name(array.dtype), "data": self._shared.store(lambda: array)})
        return -len(self._constants)

    def _action(self, action: Call | RangeCheck) -> dict[str, Any]:
        if isinstance(action, RangeCheck):
            return {"check": self._value(action.tensor), "label": action.label, "low": action.low, "high": action.high}
        key = id(action.description), action.symbols
        if key not in self._plan_numbers:
            self._plan_numbers[key] = len(self._plans)
            self._plans.append(self._plan(action))
        return {
            "plan": self._plan_numbers[key],
            "inputs": [self._value(tensor) for tensor in action.inputs],
            "outputs": [self._value(tensor) for tensor in action.outputs],
        }

    def _plan(self, call: Call) -> dict[str, Any]:
        description = call.description

        def fixed(*sizes: Size) -> tuple[int, ...]:
            return tuple(call.schedule.guards.evaluator(sizes)(*call.symbols))

        numbers = [self._texture(texture, *fixed(texture.height)) for texture in description.textures]

        def transfer(x: Transfer) -> dict[str, Any]:
            layout = {"format": x.format, "lanes": x.lanes, "width": x.width}
            parts = [(numbers[texture], *fixed(rows)) for texture, rows in x.textures]
            return {"name": x.name, "type": type_name(x.dtype), "dims": fixed(*x.shape), "parts": parts, **layout}

        def draw(x: Draw) -> dict[str, Any]:
            return {
                "label": ", ".join(x.step.origin) if x.step else "",
                "shader": self._shared.shader(x.source),
                "samplers": [numbers[texture] for texture in x.samplers],
                "targets": [numbers[texture] for texture in x.targets],
                "box": fixed(x.width, x.rows),
                "sizes": fixed(*x.sizes),
                "cost": fixed(x.cost)[0],
            }

        return {
            "vertex": self._shared.shader(description.vertex_source),
            "inputs": [transfer(x) for x in description.inputs],
            "draws": [draw(x) for x in description.draws],
            "alarms": [(numbers[x.texture], x.width, *fixed(x.rows)) for x in description.alarms],
            "outputs": [transfer(x) for x in description.outputs],
        }

    def _texture(self, texture: Texture, height: int) -> int:
        number = len(self._textures)
        if texture.key is not None:
            number = self._weight_textures.setdefault(texture.key, number)
        if number == len(self._textures):
            data = {} if texture.data is None else {"data": self._shared.store(texture.data, texture.key)}
            self._textures.append({"format": texture.format, "width": texture.width, "height": height, **data})
        return number
