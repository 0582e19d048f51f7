"""Builds a Program from a schedule's draws, and lets tensors that are never alive together share a texture."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from glinfer import ir
from glinfer.backend import Schedule, Step, half_precision_tensors
from glinfer.dtypes import DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Input, Shape, Size, Tensor
from glinfer_webgl_compat._compile.es100 import constant_refusal, new_shader
from glinfer_webgl_compat._compile.products import QuadProduct
from glinfer_webgl_compat._compile.shader import Placed, Shader
from glinfer_webgl_compat._compile.storage import Storage, StoragePolicy
from glinfer_webgl_compat._glsl import vertex_source
from glinfer_webgl_compat._program import VERSION, Draw, Format, OverflowFlag, Program, Texture, Transfer, Weights
from glinfer_webgl_compat._target import Capabilities


class _Request(NamedTuple):
    """A texture that a tensor asks for. Requests of one family may be served by one texture."""

    format: Format
    width: int
    height: Size
    family: Hashable
    weights: Weights | None = None


class ProgramBuilder:
    """A Program in the making. Until `finish`, each use of memory has a texture of its own."""

    def __init__(self, schedule: Schedule, capabilities: Capabilities, policy: StoragePolicy) -> None:
        self.capabilities, self.policy = capabilities, policy
        self.memory: dict[Tensor, Placed] = {}
        #: The results that need not be stored exactly.
        self.halves = half_precision_tensors(schedule) if policy.writes_halves else set()
        products = [step.primitive for step in schedule.steps if isinstance(step.primitive, QuadProduct)]
        self.image_widths = [product.space[-1] for product in products if product.space]
        self.draws: list[Draw] = []
        self._steps = {step: position for position, step in enumerate(schedule.steps)}
        self._shaders: dict[str, int] = {}
        self._requests: list[_Request] = []
        self._flags: list[OverflowFlag] = []
        for tensor in schedule.constants:
            if capabilities.glsl == 1 and (reason := constant_refusal(tensor)):  # a pass or a kernel made it
                raise UnsupportedError(f"{', '.join(tensor.origin) or 'a constant'}: {reason}")
            self._place_constant(policy.of_constant(tensor, exact=tensor not in self.halves))
        self._inputs = [self._input(tensor) for tensor in schedule.inputs]

    def shader(self, flag: int | None = None) -> Shader:
        return new_shader(self.capabilities.glsl, self.memory, flag)

    def scratch(self, format: Format, width: int, height: Size, family: Hashable = None) -> int:
        """A texture to draw to. It shares memory only within its `family`."""
        varying_height = None if isinstance(height, int) else ir.size_key(height)
        self._requests.append(_Request(format, width, height, (format, width.bit_length(), varying_height, family)))
        return len(self._requests) - 1

    def place(self, storage: Storage) -> Placed:
        textures = tuple(self.scratch(storage.format, storage.width, rows) for rows in storage.parts)
        self.memory[storage.tensor] = Placed(storage, textures)
        return self.memory[storage.tensor]

    def place_bands(self, tensor: Tensor, storage: Storage, bands: int) -> Placed:
        """Textures for one draw to write at once, which WebGL requires to be of one size."""
        family = (storage.width, ir.size_key(storage.height)) if bands > 1 else None
        textures = tuple(self.scratch(storage.format, storage.width, storage.height, family) for _ in range(bands))
        self.memory[tensor] = Placed(storage, textures, bands)
        return self.memory[tensor]

    def overflow_flag(self, storage: Storage) -> Placed:
        """Textures in which a draw marks the integers that overflow. The draws of one layout share them."""
        textures = []
        for height, rows in zip(storage.parts, ir.formulas(storage.parts), strict=True):
            flag = next((flag for flag in self._flags if (flag.width, flag.rows) == (storage.width, rows)), None)
            if flag is None:
                flag = OverflowFlag(self.scratch("rgba8", storage.width, height, len(self._flags)), storage.width, rows)
                self._flags.append(flag)
            textures.append(flag.texture)
        return Placed(storage, tuple(textures))

    def draw(
        self, step: Step | None, shader: Shader, title: str, targets: Sequence[int], rows: Size, cost: Size
    ) -> None:
        """Add a draw over the first rows of some textures."""
        draft = self.draft(step, shader, title, self._requests[targets[0]].width, cost)
        self.draws.append(replace(draft, targets=tuple(targets), rows=ir.formulas([rows])[0]))

    def draft(self, step: Step | None, shader: Shader, title: str, width: int, cost: Size) -> Draw:
        """A draw that has no targets and no rows yet."""
        if len(shader.samplers) > self.capabilities.samplers:
            raise UnsupportedError(
                f"{', '.join(step.origin) if step else title} reads {len(shader.samplers)} textures at once, "
                f"and the limit on samplers is {self.capabilities.samplers}"
            )
        number = self._shaders.setdefault(shader.source([title]), len(self._shaders))
        position, sizes = None if step is None else self._steps[step], ir.formulas(shader.sizes)
        return Draw(position, number, tuple(shader.samplers), (), width, 0, sizes, *ir.formulas([cost]))

    def transfer(self, name: str, tensor: Tensor, shape: Shape, dtype: DType) -> Transfer:
        storage, textures = self.memory[tensor].storage, self.memory[tensor].textures
        parts = tuple(zip(textures, ir.formulas(storage.parts), strict=True))
        return Transfer(name, dtype, ir.formulas(shape), storage.format, storage.lanes, storage.width, parts)

    def finish(self, outputs: Sequence[Transfer]) -> Program:
        textures, slots = self._share_textures(outputs)

        def moved(transfer: Transfer) -> Transfer:
            return replace(transfer, textures=tuple((slots[texture], rows) for texture, rows in transfer.textures))

        draws = [
            replace(
                draw, samplers=tuple(slots[n] for n in draw.samplers), targets=tuple(slots[n] for n in draw.targets)
            )
            for draw in self.draws
        ]
        return Program(
            VERSION,
            vertex_source(self.capabilities.glsl),
            tuple(self._shaders),
            tuple(Texture(x.format, x.width, ir.formulas([x.height])[0], x.weights) for x in textures),
            tuple(map(moved, self._inputs)),
            tuple(draws),
            tuple(map(moved, outputs)),
            tuple(replace(flag, texture=slots[flag.texture]) for flag in self._flags),
            tuple(step.origin for step in self._steps),
        )

    def _input(self, tensor: Tensor) -> Transfer:
        assert isinstance(tensor.source, Input)
        self.place(self.policy.of_transfer(tensor))
        return self.transfer(tensor.source.name, tensor, tensor.shape, tensor.dtype)

    def _place_constant(self, storage: Storage) -> None:
        for part, texture in enumerate(self.place(storage).textures):
            self._requests[texture] = self._requests[texture]._replace(weights=storage.weights(part))

    def _share_textures(self, outputs: Sequence[Transfer]) -> tuple[list[_Request], dict[int, int]]:
        """The textures that are really made, and which of them stands for each of the provisional ones."""
        uses = [[n for x in self._inputs for n, _ in x.textures] + [flag.texture for flag in self._flags]]
        uses += [[*draw.samplers, *draw.targets] for draw in self.draws]
        uses += [[n for x in outputs for n, _ in x.textures] + [flag.texture for flag in self._flags]]
        last_use = {n: time for time, used in enumerate(uses) for n in used}
        made: list[_Request] = []
        slots: dict[int, int] = {}
        idle: dict[Hashable, list[int]] = {}
        for time, used in enumerate(uses):
            for n in used:
                wanted, candidates = self._requests[n], idle.setdefault(self._requests[n].family, [])
                if n in slots:
                    continue
                if wanted.weights is None and candidates:
                    slots[n] = min(candidates, key=lambda slot: abs(ir.hint(made[slot].height - wanted.height)))
                    candidates.remove(slots[n])
                    made[slots[n]] = _covering(made[slots[n]], wanted)
                else:
                    slots[n] = len(made)
                    made.append(wanted)
            for n in dict.fromkeys(used):
                if last_use[n] == time and self._requests[n].weights is None:
                    idle[self._requests[n].family].append(slots[n])
        return made, slots


def _covering(a: _Request, b: _Request) -> _Request:
    return a._replace(width=max(a.width, b.width), height=max(a.height, b.height, key=ir.hint))
