"""Builds each step's launch. Networks repeat their layers, and equal steps share one."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from glinfer import ir
from glinfer.backend import Device, Step
from glinfer.ir import Expr, Primitive, Tensor
from glinfer_wgpu_gl._compile.shader import Launch


def build_launches(steps: Sequence[Step], device: Device) -> list[Launch]:
    built: dict[Hashable, tuple[Launch, list[Tensor]]] = {}
    launches = []
    for step in steps:
        key, tensors = _structure(step)
        if key in built:
            launch, originals = built[key]
            own = dict(zip(originals, tensors, strict=True))
            launches.append(dataclasses.replace(launch, reads={own[x]: access for x, access in launch.reads.items()}))
            continue
        literals = sum(x.literal_reads for x in tensors)
        launches.append(step.build(device))
        # Unrolling turns small weights into literals, and a stranger's kernel may print anything of its own step.
        if sum(x.literal_reads for x in tensors) == literals and _is_ours(step):
            built[key] = launches[-1], tensors
    return launches


def _is_ours(step: Step) -> bool:
    return str(getattr(step.kernel.build, "__module__", "")).startswith(f"{__package__}.")


def _structure(step: Step) -> tuple[Hashable, list[Tensor]]:
    """All of a step but which tensors it has, and those tensors in order."""
    tensors: dict[Tensor, int] = {}
    parts = step.primitive, tuple(step.operands.items()), step.epilogue, step.output
    return (id(step.kernel), _describe(parts, tensors)), list(tensors)


def _describe(value: Any, tensors: dict[Tensor, int]) -> Hashable:
    if isinstance(value, Tensor):
        return tensors.setdefault(value, len(tensors)), repr(value.shape), value.dtype, repr(value.bounds)
    if isinstance(value, Expr):
        order = ir.post_order([value], lambda node: node.args if node.reads else ())
        numbers = {node: n for n, node in enumerate(order)}
        return tuple(
            (n.op, n.dtype, _describe(n.value, tensors), *map(numbers.get, n.args)) if n.reads else n.serial
            for n in order
        )
    if isinstance(value, Primitive):
        return type(value), *(_describe(getattr(value, field.name), tensors) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        return tuple(_describe(item, tensors) for item in value)
    if isinstance(value, ir.Sym):
        return value.key
    return (type(value), value) if isinstance(value, Hashable) else id(value)
