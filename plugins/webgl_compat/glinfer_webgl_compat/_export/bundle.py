"""Turns a model into the files of an export. `runtime.mjs` reads what is described here."""

import functools
import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from glinfer import InferenceSession, dtypes
from glinfer.aot import compile_model
from glinfer.backend import DeviceInfo
from glinfer.dtypes import Array
from glinfer.errors import UnsupportedError
from glinfer.program import Argument, Call, CompiledModel, Computed, Plan, RangeCheck, TensorType
from glinfer_webgl_compat._compile.device import FragmentDevice
from glinfer_webgl_compat._export.folder import FORMAT_VERSION
from glinfer_webgl_compat._export.interface import declare, input_types, type_name
from glinfer_webgl_compat._program import Draw, Program, Texture, Transfer
from glinfer_webgl_compat._target import Capabilities, Options
from glinfer_webgl_compat._texels import packed_weights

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
    with InferenceSession(model, "numpy") as session:
        inputs = input_types(session, shapes)
    shared = _Shared()
    variants: list[dict[str, Any]] = []
    used = math.inf
    for count in _RENDER_TARGETS:
        if used <= count:  # the last variant serves this device too
            continue
        capabilities = replace(best, render_targets=count).lowered(limits)
        _log.debug("planning for %d render targets", capabilities.render_targets)
        compiled = _compiled(model, target, capabilities, inputs)
        variants.append(_Variant(compiled, shared).describe())
        used = _most_targets(compiled)
    weights = shared.weights()
    plan = {
        "format": FORMAT_VERSION,
        "target": target,
        "weights": {"bytes": len(weights), "fingerprint": list(weights[:_FINGERPRINT_BYTES])},
        "inputs": _signature(compiled.inputs),
        "outputs": _signature(compiled.outputs),
        "shaders": list(shared.shaders),
        "variants": variants,
    }
    # With no "<" in it, a name cannot end a script element that the module is pasted into.
    literal = json.dumps(plan, separators=(",", ":")).replace("</", "\\u003c/").replace("<!", "\\u003c!")
    declarations = Template(_resource("model.d.mts")).substitute(
        inputs=declare(compiled.inputs, "Feed"), outputs=declare(compiled.outputs, "Tensor")
    )
    return {
        "weights.bin": weights,
        "model.mjs": f"{_resource('runtime.mjs')}\nconst PLAN = {literal};\n".encode(),
        "model.d.mts": declarations.encode(),
        "index.html": _resource("index.html").encode(),
    }


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _compiled(model: Path, target: str, capabilities: Capabilities, inputs: Mapping[str, TensorType]) -> CompiledModel:
    device = FragmentDevice(DeviceInfo(target, 0, "a browser", "integrated"), capabilities, Options())
    try:
        compiled = compile_model(model, device, inputs)
        for instruction in compiled.main.instructions:
            if not isinstance(instruction, Call):
                raise UnsupportedError(f"{instruction.node}: its course depends on the data, and an export's is fixed")
    except UnsupportedError as error:
        raise UnsupportedError(f"the model cannot be exported to {target}: {error}") from error
    return compiled


def _most_targets(model: CompiledModel) -> int:
    return max((len(draw.targets) for plan in model.plans if plan.program for draw in plan.program.draws), default=1)


def _signature(tensors: Mapping[str, TensorType]) -> list[dict[str, Any]]:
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
    """A compiled model of fixed sizes as JSON. Its values are numbered, from the model's inputs on."""

    def __init__(self, model: CompiledModel, shared: _Shared) -> None:
        self._model, self._shared = model, shared
        self._values = {value: number for number, value in enumerate(model.main.inputs)}
        self._made = len(self._values)
        self._constants: list[dict[str, Any]] = []
        self._textures: list[dict[str, Any]] = []
        self._weight_textures: dict[str, int] = {}

    def describe(self) -> dict[str, Any]:
        model = self._model
        plans = [plan.program and self._program(plan.program) for plan in model.plans]
        calls = [call for call in model.main.instructions if isinstance(call, Call)]
        actions = [action for call in calls for action in self._actions(call, model.plans[call.plan])]
        numbers = {n: rank for rank, n in enumerate(n for n, plan in enumerate(plans) if plan)}
        return {
            "textures": self._textures,
            "plans": list(filter(None, plans)),
            "actions": [
                action | {"plan": numbers[action["plan"]]} if "plan" in action else action for action in actions
            ],
            "outputs": list(map(self._value, model.main.outputs)),
            "constants": self._constants,
        }

    def _value(self, value: int) -> int:
        """The runtime's number for one of the model's values. Constants have the negative ones: -1 is the first."""
        if value not in self._values:
            constant = self._model.constants[value]
            array = constant.read().astype(dtypes.compute_type(constant.dtype))
            self._constants.append({"type": type_name(array.dtype), "data": self._shared.store(lambda: array)})
            self._values[value] = -len(self._constants)
        return self._values[value]

    def _actions(self, call: Call, plan: Plan) -> Iterator[dict[str, Any]]:
        """A call's checks of its inputs, its run, and its checks of what that computed."""
        for check in plan.checks:
            if isinstance(check.indices, Argument):
                yield _check(check, self._value(call.inputs[check.indices.position]))
        if plan.program is not None:
            outputs = range(self._made, self._made + len(plan.program.outputs))
            self._made = outputs.stop
            yield {
                "plan": call.plan,
                "inputs": [self._value(call.inputs[n]) for n in plan.arguments],
                "outputs": [*outputs],
            }
            yield from (_check(c, outputs[c.indices.position]) for c in plan.checks if isinstance(c.indices, Computed))
            results = zip(call.outputs, plan.results, strict=True)
            self._values |= {value: outputs[x.position] for value, x in results if isinstance(x, Computed)}

    def _program(self, program: Program) -> dict[str, Any]:
        numbers = list(map(self._texture, program.textures))

        def transfer(x: Transfer) -> dict[str, Any]:
            layout = {"format": x.format, "lanes": x.lanes, "width": x.width}
            parts = [(numbers[texture], rows) for texture, rows in x.textures]
            return {"name": x.name, "type": type_name(x.dtype), "dims": x.shape, "parts": parts, **layout}

        def draw(x: Draw) -> dict[str, Any]:
            return {
                "label": program.label(x),
                "shader": self._shared.shader(program.shaders[x.shader]),
                "samplers": [numbers[texture] for texture in x.samplers],
                "targets": [numbers[texture] for texture in x.targets],
                "box": (x.width, x.rows),
                "sizes": x.sizes,
                "cost": x.cost,
            }

        return {
            "vertex": self._shared.shader(program.vertex_source),
            "inputs": [transfer(x) for x in program.inputs],
            "draws": [draw(x) for x in program.draws],
            "flags": [(numbers[x.texture], x.width, x.rows) for x in program.overflow_flags],
            "outputs": [transfer(x) for x in program.outputs],
        }

    def _texture(self, texture: Texture) -> int:
        number = len(self._textures)
        if texture.weights is not None:
            number = self._weight_textures.setdefault(texture.key, number)
        if number == len(self._textures):
            self._textures.append({"format": texture.format, "width": texture.width, "height": texture.height})
            if texture.weights is not None:
                self._textures[-1]["data"] = self._shared.store(functools.partial(packed_weights, texture), texture.key)
        return number


def _check(check: RangeCheck, value: int) -> dict[str, Any]:
    return {"check": value, "label": check.node, "low": check.low, "high": check.high}
