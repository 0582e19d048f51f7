"""The stages of planning, in order."""

from collections.abc import Sequence

from glinfer import tensor as T
from glinfer._plan.fusion import fuse
from glinfer._plan.in_place import join_in_place
from glinfer._plan.prologues import absorb_maps
from glinfer._plan.rounding import round_marked
from glinfer._plan.selection import select_kernels
from glinfer._plan.steps import build_schedule
from glinfer._registry import Registry
from glinfer.backend import Device, Schedule
from glinfer.ir import Guards, Tensor


def make_schedule(outputs: Sequence[Tensor], guards: Guards, registry: Registry, device: Device) -> Schedule:
    # Each output is a copy that lies row-major. Where its tensor already does, the copy costs no step.
    copies = [T.stored(x) for x in outputs]
    for copy, original in zip(copies, outputs, strict=True):
        copy.origin = original.origin
    for graph_pass in registry.passes:
        graph_pass.run(copies)
    round_marked(copies)
    kernels = select_kernels(copies, registry.kernels(device), device)
    schedule = build_schedule(kernels, fuse(list(kernels), copies, device), copies, guards)
    return join_in_place(absorb_maps(schedule, device), device)
