"""Compiles a model for WebGL, and describes its Programs for executor.mjs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.backend import DeviceInfo
from glinfer.dtypes import Array
from glinfer.errors import InputError
from glinfer.export import Compile, ExportTarget, Store, Variant, linked, type_name
from glinfer_webgl_compat._compile.device import FragmentDevice
from glinfer_webgl_compat._program import Draw, Program, Texture, Transfer, Weights
from glinfer_webgl_compat._target import Capabilities, Options
from glinfer_webgl_compat._texels import packed_weights

#: More render targets are faster, so there is a variant for each common number. WebGL 2 promises 4 draw buffers,
#: but not that they may all be float32: an iPhone before the A11 accepts two.
_RENDER_TARGETS = (8, 4, 1)


class _WebGl(ExportTarget):
    limits = ("max_texture_size", "samplers", "render_targets", "float_targets", "float_textures")

    def __init__(self, name: str, best: Capabilities, *, priority: int | None = None, is_default: bool = False) -> None:
        self.name, self._best, self.priority, self.is_default = name, best, priority, is_default
        self.has_free_sizes = best.glsl > 1

    def variants(self, compile: Compile, limits: Mapping[str, int], precision: str) -> Iterator[Variant]:
        best, half = self._best.lowered(limits), precision == "float16"
        if half and not best.half_textures:
            raise InputError(f"{self.name} has no half floats: leave out --precision, or choose another target")
        # The extension that renders to float32 renders to halves too.
        best = replace(best, half_targets=half and best.float_targets)
        used = _RENDER_TARGETS[0] + 1
        for count in _RENDER_TARGETS:
            if used > count:  # otherwise the last variant serves this device too
                capabilities = best.lowered({"render_targets": count})
                info = DeviceInfo(self.name, 0, "a browser", "integrated")
                model = compile(FragmentDevice(info, capabilities, Options(half=half, half_weights=half)))
                needs = _needs([plan.program for plan in model.plans if plan.program], capabilities)
                used = needs["render_targets"]
                yield Variant(model, needs)

    def describe(self, programs: Sequence[Program], store: Store) -> dict[str, Any]:
        textures = _Textures(store)
        return {"programs": [_program(program, textures, store) for program in programs], "textures": textures.listed}

    def executor(self) -> str:
        return linked(__package__, "context.mjs", "executor.mjs", f"{self.name}.mjs")


def _needs(programs: Sequence[Program], capabilities: Capabilities) -> dict[str, int]:
    """What some Programs really use of each limit."""
    textures = [texture for program in programs for texture in program.textures]
    draws = [(draw, program.textures[draw.targets[0]]) for program in programs for draw in program.draws]
    sides = [n if isinstance(n, int) else capabilities.max_texture_size for x in textures for n in (x.width, x.height)]
    return {
        "float_textures": int(any(texture.format.endswith("32f") for texture in textures)),
        "float_targets": int(any(target.format.endswith("f") for _, target in draws)),
        "max_texture_size": max(sides, default=1),
        "samplers": max((len(draw.samplers) for draw, _ in draws), default=0),
        "render_targets": max((len(draw.targets) for draw, _ in draws), default=1),
    }


class _Textures:
    """The textures of a variant's Programs, which share those that hold the same weights."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.listed: list[dict[str, Any]] = []
        self._weights: dict[str, int] = {}

    def number(self, texture: Texture) -> int:
        number = len(self.listed)
        if texture.weights is not None:
            number = self._weights.setdefault(texture.key, number)
        if number == len(self.listed):
            described = {"format": texture.format, "width": texture.width, "rows": self._store.formula(texture.height)}
            if texture.weights is not None:
                described |= self._stored(texture, texture.weights)
            self.listed.append(described)
        return number

    def _stored(self, texture: Texture, weights: Weights) -> dict[str, Any]:
        """A texture has a byte for an integer of four bits. The download has two to a byte, counted from `least`."""
        dtype = weights.data.dtype
        low, high = dtypes.integer_range(dtype) if dtypes.is_integer(dtype) else (0, 255)
        if texture.format != "rgba8" or high - low > 15:
            return {"span": self._store.weights(texture.key, functools.partial(packed_weights, texture))}

        def paired() -> Array:
            nibbles = (packed_weights(texture).reshape(-1) - (low + weights.bias)) & 15
            return np.asarray(nibbles[::2] | nibbles[1::2] << 4)

        return {"span": self._store.weights(texture.key, paired), "least": low + weights.bias}


def _program(program: Program, textures: _Textures, store: Store) -> dict[str, Any]:
    numbers = list(map(textures.number, program.textures))

    def transfer(x: Transfer) -> dict[str, Any]:
        layout = {"format": x.format, "lanes": x.lanes, "width": x.width}
        parts = [(numbers[texture], store.formula(rows)) for texture, rows in x.textures]
        return {"name": x.name, "type": type_name(x.dtype), "dims": store.formulas(x.shape), "parts": parts, **layout}

    def draw(x: Draw) -> dict[str, Any]:
        return {
            "label": program.label(x),
            "shader": store.shader(program.shaders[x.shader]),
            "samplers": [numbers[texture] for texture in x.samplers],
            "targets": [numbers[texture] for texture in x.targets],
            "box": (x.width, store.formula(x.rows)),
            "sizes": store.formulas(x.sizes),
            "cost": store.formula(x.cost),
        }

    return {
        "vertex": store.shader(program.vertex_source),
        "scratch": [n for n, texture in zip(numbers, program.textures, strict=True) if texture.weights is None],
        "inputs": [transfer(x) for x in program.inputs],
        "draws": [draw(x) for x in program.draws],
        "overflowFlags": [(numbers[x.texture], x.width, store.formula(x.rows)) for x in program.overflow_flags],
        "outputs": [transfer(x) for x in program.outputs],
    }


TARGETS = (
    _WebGl(
        "webgl2", Capabilities(2, render_targets=8, half_textures=True, index_bits=31), priority=10, is_default=True
    ),
    _WebGl("webgl1", Capabilities(1, render_targets=8)),
)
