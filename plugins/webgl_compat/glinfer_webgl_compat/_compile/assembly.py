"""Collects a schedule's draws, and lets tensors that are never alive together share a texture."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from glinfer import ir
from glinfer.backend import Schedule, Step, half_precision_tensors
from glinfer.dtypes import Array, DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant, Input, Shape, Size, Tensor
from glinfer_webgl_compat._compile.description import Alarm, Description, Draw, Format, Texture, Transfer
from glinfer_webgl_compat._compile.es100 import Es100Shader, constant_refusal
from glinfer_webgl_compat._compile.products import QuadProduct
from glinfer_webgl_compat._compile.settings import Capabilities
from glinfer_webgl_compat._compile.shader import Placed, Shader, vertex_source
from glinfer_webgl_compat._compile.storage import Storage, StoragePolicy


def new_shader(glsl: int, memory: dict[Tensor, Placed], alarm: int | None = None) -> Shader:
    return Es100Shader(memory, alarm) if glsl == 1 else Shader(glsl, memory)


class Assembly:
    """A plan being compiled. Until `finish`, each use of memory has a texture of its own."""

    def __init__(self, schedule: Schedule, capabilities: Capabilities, policy: StoragePolicy) -> None:
        self.capabilities, self.policy = capabilities, policy
        self.memory: dict[Tensor, Placed] = {}
        #: The results that need not be stored exactly.
        self.halves = half_precision_tensors(schedule) if policy.writes_halves else set()
        products = [step.primitive for step in schedule.steps if isinstance(step.primitive, QuadProduct)]
        self.image_widths = [product.space[-1] for product in products if product.space]
        self.draws: list[Draw] = []
        self._textures: list[Texture] = []
        self._families: list[Hashable] = []
        self._alarms: list[Alarm] = []
        for tensor in schedule.constants:
            if capabilities.glsl == 1 and (reason := constant_refusal(tensor)):  # a pass or a kernel made it
                raise UnsupportedError(f"{', '.join(tensor.origin) or 'a constant'}: {reason}")
            self._place_constant(policy.of_constant(tensor))
        self._inputs = [self._input(tensor) for tensor in schedule.inputs]

    def shader(self, alarm: int | None = None) -> Shader:
        return new_shader(self.capabilities.glsl, self.memory, alarm)

    def scratch(self, format: Format, width: int, height: Size, family: Hashable = None) -> int:
        """A texture to draw to. It shares memory only within its `family`."""
        self._textures.append(Texture(format, width, height))
        varying_height = None if isinstance(height, int) else ir.size_key(height)
        self._families.append((format, width.bit_length(), varying_height, family))
        return len(self._textures) - 1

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

    def alarm(self, storage: Storage) -> Placed:
        """Textures in which a draw raises the alarm. The draws of one layout share them."""
        textures = []
        for rows in storage.parts:
            alarm = next((a for a in self._alarms if a.width == storage.width and ir.same_size(a.rows, rows)), None)
            if alarm is None:
                alarm = Alarm(self.scratch("rgba8", storage.width, rows, len(self._alarms)), storage.width, rows)
                self._alarms.append(alarm)
            textures.append(alarm.texture)
        return Placed(storage, tuple(textures))

    def draw(
        self, step: Step | None, shader: Shader, title: str, targets: Sequence[int], rows: Size, cost: Size
    ) -> None:
        """Add a draw over the first rows of some textures."""
        draft = self.draft(step, shader, title, self._textures[targets[0]].width, cost)
        self.draws.append(replace(draft, targets=tuple(targets), rows=rows))

    def draft(self, step: Step | None, shader: Shader, title: str, width: int, cost: Size) -> Draw:
        """A draw that has no targets and no rows yet."""
        if len(shader.samplers) > self.capabilities.samplers:
            raise UnsupportedError(
                f"{', '.join(step.origin) if step else title} reads {len(shader.samplers)} textures at once, "
                f"and the limit on samplers is {self.capabilities.samplers}"
            )
        return Draw(step, shader.source([title]), tuple(shader.samplers), (), width, 0, tuple(shader.sizes), cost)

    def transfer(self, name: str, tensor: Tensor, shape: Shape, dtype: DType) -> Transfer:
        storage, textures = self.memory[tensor].storage, self.memory[tensor].textures
        parts = tuple(zip(textures, storage.parts, strict=True))
        return Transfer(name, dtype, shape, storage.format, storage.lanes, storage.width, parts)

    def finish(self, outputs: Sequence[Transfer]) -> Description:
        textures, slots = self._share_textures(outputs)

        def moved(transfer: Transfer) -> Transfer:
            return replace(transfer, textures=tuple((slots[texture], rows) for texture, rows in transfer.textures))

        draws = [
            replace(
                draw, samplers=tuple(slots[n] for n in draw.samplers), targets=tuple(slots[n] for n in draw.targets)
            )
            for draw in self.draws
        ]
        return Description(
            vertex_source(self.capabilities.glsl),
            tuple(textures),
            tuple(map(moved, self._inputs)),
            tuple(draws),
            tuple(map(moved, outputs)),
            tuple(replace(alarm, texture=slots[alarm.texture]) for alarm in self._alarms),
        )

    def _input(self, tensor: Tensor) -> Transfer:
        assert isinstance(tensor.source, Input)
        self.place(self.policy.of_transfer(tensor))
        return self.transfer(tensor.source.name, tensor, tensor.shape, tensor.dtype)

    def _place_constant(self, storage: Storage) -> None:
        source = storage.tensor.source
        assert isinstance(source, Constant)
        key = f"{source.key} {storage.tensor.dtype} {storage.encoding} {storage.shape} {storage.block} {storage.width}"
        for part, texture in enumerate(self.place(storage).textures):
            data: Callable[[], Array] = functools.partial(_part_of, storage, source, part)
            self._textures[texture] = replace(self._textures[texture], key=f"{key} {part}", data=data)

    def _share_textures(self, outputs: Sequence[Transfer]) -> tuple[list[Texture], dict[int, int]]:
        """The textures that are really made, and which of them stands for each of the provisional ones."""
        uses = [[n for x in self._inputs for n, _ in x.textures] + [alarm.texture for alarm in self._alarms]]
        uses += [[*draw.samplers, *draw.targets] for draw in self.draws]
        uses += [[n for x in outputs for n, _ in x.textures] + [alarm.texture for alarm in self._alarms]]
        last_use = {n: time for time, used in enumerate(uses) for n in used}
        made: list[Texture] = []
        slots: dict[int, int] = {}
        idle: dict[Hashable, list[int]] = {}
        for time, used in enumerate(uses):
            for n in used:
                wanted, candidates = self._textures[n], idle.setdefault(self._families[n], [])
                if n in slots:
                    continue
                if wanted.data is None and candidates:
                    slots[n] = min(candidates, key=lambda slot: abs(ir.hint(made[slot].height - wanted.height)))
                    candidates.remove(slots[n])
                    made[slots[n]] = _covering(made[slots[n]], wanted)
                else:
                    slots[n] = len(made)
                    made.append(wanted)
            for n in dict.fromkeys(used):
                if last_use[n] == time and self._textures[n].data is None:
                    idle[self._families[n]].append(slots[n])
        return made, slots


def _covering(a: Texture, b: Texture) -> Texture:
    return Texture(a.format, max(a.width, b.width), max(a.height, b.height, key=ir.hint))


def _part_of(storage: Storage, source: Constant, part: int) -> Array:
    start = part * storage.width
    return storage.pack(source.read())[start : start + int(storage.parts[part])]
