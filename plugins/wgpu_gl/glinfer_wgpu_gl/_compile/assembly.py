"""What is worked out from a schedule before the driver is called: shaders, formats, shared buffers and barriers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from glinfer import ir
from glinfer.backend import Schedule, Step
from glinfer.errors import UnsupportedError
from glinfer.ir import Tensor
from glinfer_wgpu_gl._compile.dialects import PRINTERS
from glinfer_wgpu_gl._compile.formats import choose_formats
from glinfer_wgpu_gl._compile.launches import build_launches
from glinfer_wgpu_gl._compile.linking import Module, link
from glinfer_wgpu_gl._compile.shader import Launch
from glinfer_wgpu_gl._compile.storage import Format

if TYPE_CHECKING:
    from glinfer_wgpu_gl._runtime.device import ComputeDevice


@dataclass(frozen=True)
class Assembly:
    """The lists but `groups` have an item for each step."""

    launches: list[Launch]
    modules: list[Module]
    sources: list[str]
    barriers: list[bool]
    formats: dict[Tensor, Format]
    #: The tensors that share each scratch buffer.
    groups: list[list[Tensor]]


def assemble(schedule: Schedule, device: "ComputeDevice") -> Assembly:
    launches = build_launches(schedule.steps, device)
    formats = choose_formats(schedule, launches, device.target.stores_halves)
    modules = [
        link(launch, step.output, schedule, formats, device.target)
        for step, launch in zip(schedule.steps, launches, strict=True)
    ]
    for step, module in zip(schedule.steps, modules, strict=True):
        _check_limits(step, module, device)
    groups = schedule.share_memory(lambda x: formats[x].nbytes(ir.hint(x.size)))
    sources = list(map(PRINTERS[device.target.dialect], modules))
    return Assembly(launches, modules, sources, _place_barriers(modules, groups), formats, groups)


def name_of(step: Step) -> str:
    return ", ".join(step.origin[-3:]) or step.kernel.name


def slots_of(groups: Sequence[Sequence[Tensor]]) -> dict[Tensor, int]:
    return {tensor: slot for slot, group in enumerate(groups) for tensor in group}


def _check_limits(step: Step, module: Module, device: "ComputeDevice") -> None:
    if step.output.size >= 2**31:
        raise UnsupportedError(f"{name_of(step)} has {ir.hint(step.output.size)} elements, and the limit is 2**31")
    if len(module.bindings) > device.limits.bindings:
        raise UnsupportedError(
            f"{name_of(step)} needs {len(module.bindings)} bindings of {device.target.piece_bytes} bytes, "
            f"and the device has {device.limits.bindings}"
        )


def _place_barriers(modules: Sequence[Module], groups: Sequence[Sequence[Tensor]]) -> list[bool]:
    """A step waits only if it touches memory that is being written, or writes what is being read."""
    slots = slots_of(groups)
    barriers: list[bool] = []
    reading: set[int] = set()
    writing: set[int] = set()
    for module in modules:
        reads = {slots[b.tensor] for b in module.bindings if b.tensor in slots and not b.writable}
        target = next(slots[b.tensor] for b in module.bindings if b.writable)
        barriers.append(bool(reads & writing) or target in reading or target in writing)
        if barriers[-1]:
            reading, writing = set(), set()
        reading |= reads
        writing.add(target)
    return barriers
