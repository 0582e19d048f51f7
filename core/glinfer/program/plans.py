"""A plan: a kernel set's Program, the inputs that it is valid for, and where each of its results comes from."""

from __future__ import annotations

from typing import Any, TypeAlias

from glinfer.dtypes import DType
from glinfer.program.encoding import Blob, plain_data
from glinfer.program.formulas import Formula


@plain_data
class Pattern:
    """What one input of a plan must look like. A symbol takes its value where it first stands alone."""

    dtype: DType
    shape: tuple[Formula, ...]
    #: The elements of a small integer tensor that holds sizes. It is read back before the plan runs.
    elements: tuple[Formula, ...] | None = None
    #: The bytes of any other tensor whose values decided the plan.
    contents: bytes | None = None


@plain_data
class Argument:
    """One of the plan's inputs, unchanged."""

    position: int


@plain_data
class Computed:
    """One of the Program's outputs."""

    position: int
    dtype: DType
    shape: tuple[Formula, ...]


@plain_data
class FromSizes:
    """An array that the host makes from the symbols. It may have no elements."""

    dtype: DType
    shape: tuple[Formula, ...]
    elements: tuple[Formula, ...]


@plain_data
class Prefix:
    """The first elements of one of the Program's outputs. Their size along `axis` is another, which is read back."""

    elements: Source
    shape: tuple[Formula, ...]
    axis: int
    size: Source


Source: TypeAlias = Argument | Computed | FromSizes | Prefix | Blob


@plain_data
class RangeCheck:
    """The run fails, naming a node, unless all of some indices lie in `low..high`."""

    node: str
    indices: Source
    low: Formula
    high: Formula


@plain_data
class Plan:
    """A function from tensors to tensors. It serves a run whose inputs fit `inputs`, and for which `guards` hold."""

    inputs: tuple[Pattern, ...]
    guards: tuple[Formula, ...]
    #: The kernel set's Program. None if the device has nothing to do, or does not compile to data.
    program: Any
    #: For each input of the Program, its position among the plan's.
    arguments: tuple[int, ...]
    results: tuple[Source, ...]
    checks: tuple[RangeCheck, ...]
