"""A stage: some consecutive nodes of a graph, their plan, and the names of the values that it takes and gives."""

import math
from collections.abc import Iterator, Mapping, MutableSequence
from typing import Any, Literal, TypeAlias

import numpy as np

from glinfer import dtypes
from glinfer.backend import DeviceTensor
from glinfer.dtypes import Array
from glinfer.ir import Constant
from glinfer.program import Argument, Formula, Plan, Prefix, plain_data

#: A value's name, and its position in any sequences.
Path: TypeAlias = tuple[Any, ...]
#: The structure of a value: "tensor", a constant's key, the name of another type, or a tuple of these for a sequence.
Outline: TypeAlias = str | tuple[Any, ...]
#: The position of one of a plan's results, a tuple of these for a sequence, or None for an empty optional.
Result: TypeAlias = int | tuple[Any, ...] | None
_SYMBOLIC_VALUES = 16
_TENSORS = np.ndarray, DeviceTensor


@plain_data
class Obstacle:
    """Why a node has no plan: it needs earlier results, it has no lowering, or the device refuses its lowering."""

    kind: Literal["needs run", "needs host", "refused"]
    reason: str


@plain_data
class Stage:
    #: The values that planning looked at. Their tensors, in order, are the plan's inputs.
    inputs: dict[str, Outline]
    plan: Plan
    results: dict[str, Result]
    #: The position of the next stage's first node.
    end: int
    #: The values that no later node reads.
    dead: tuple[str, ...]
    #: The results that the next stage is likely to read on the host.
    read_next: tuple[str, ...]
    #: If set, the stage is one node that runs by itself, and its plan only has guards.
    obstacle: Obstacle | None
    #: What its operators warned of. Each session that uses it logs these.
    warnings: tuple[str, ...]
    #: Whether its Program lacks the variants of kernels for other sizes than those it was planned at.
    is_narrow: bool = False

    def tensors_in(self, values: Mapping[str, Any]) -> list[Any] | None:
        """The plan's inputs among a run's values, or None if those have another structure."""
        tensors: list[Any] = []
        for name, outline in self.inputs.items():
            if isinstance(value := values[name], _TENSORS) and outline == "tensor":
                tensors.append(value)
            elif outline_of(value, tensors) != outline:
                return None
        return tensors

    def size_of(self, name: str, axis: int | tuple[str, int]) -> Formula | None:
        """A size of one of its results, or ("element", position) of one. None if the plan does not say."""
        result = self.results.get(name)
        source = self.plan.results[result] if isinstance(result, int) else None
        if isinstance(source, Prefix) and (axis == source.axis or not isinstance(axis, int)):
            return ("counted", getattr(source.size, "position", result)) if axis == source.axis else None
        described: Any = self.plan.inputs[source.position] if isinstance(source, Argument) else source
        sizes = getattr(described, "shape" if isinstance(axis, int) else "elements", None) or ()
        position = axis if isinstance(axis, int) else axis[1]
        return sizes[position] if position < len(sizes) else None


def outline_of(value: Any, tensors: MutableSequence[Any]) -> Outline:
    """The structure of one of a run's values. Its tensors are appended to `tensors`."""
    if isinstance(value, _TENSORS):
        tensors.append(value)
        return "tensor"
    if isinstance(value, list):
        return tuple([outline_of(item, tensors) for item in value])
    return value.key if isinstance(value, Constant) else type(value).__name__


def assembled(result: Result, made: list[Any]) -> Any:
    """One of a run's values, from the results of a plan."""
    if isinstance(result, tuple):
        return [assembled(item, made) for item in result]
    return None if result is None else made[result]


def tensors_by_path(value: Any, path: Path) -> Iterator[tuple[Path, Array | DeviceTensor]]:
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from tensors_by_path(item, (*path, position))
    elif isinstance(value, np.ndarray | DeviceTensor):
        yield path, value


def holds_sizes(tensor: Array | DeviceTensor) -> bool:
    """Whether a tensor is like a shape, so that its elements may be symbols."""
    return tensor.dtype in (dtypes.INT32, dtypes.INT64) and math.prod(tensor.shape) <= _SYMBOLIC_VALUES
