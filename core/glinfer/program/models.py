"""A whole model in a form that needs no planner: calls of plans, branches and loops, over numbered values."""

from __future__ import annotations

from typing import TypeAlias

from glinfer.dtypes import DType
from glinfer.program.encoding import Blob, plain_data
from glinfer.program.plans import Plan


@plain_data
class TensorType:
    dtype: DType
    #: A free axis of an input is given by its name. A size of an output that varies is None.
    shape: tuple[int | str | None, ...]


@plain_data
class Call:
    """Run one of the model's plans. If the values do not fit its patterns and guards, the block fails."""

    plan: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@plain_data
class Block:
    """Instructions, which may also use the values of the blocks around them."""

    inputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


@plain_data
class Branch:
    """Read a condition back, run one of two blocks, and take its outputs."""

    node: str
    condition: int
    then: Block
    otherwise: Block
    outputs: tuple[int, ...]


@plain_data
class Loop:
    """Run `body` at most `trips` times, and while a condition holds. Either may be None, for no such end.

    The body takes the number of the iteration, the condition and the state. It gives the next condition, the next
    state, and then rows. The outputs are the last state, and each row's values stacked along a new first axis.
    """

    node: str
    trips: int | None
    condition: int | None
    state: tuple[int, ...]
    body: Block
    #: The shapes in which the body takes the iteration and the condition, which have one element each.
    counter_shapes: tuple[tuple[int, ...], tuple[int, ...]]
    #: What each stack is if the body never runs.
    empty_stacks: tuple[TensorType, ...]
    outputs: tuple[int, ...]


@plain_data
class Draw:
    """Give the uint32 vector that random operators count from, which has `length` elements.

    It holds two random words, the number of the run from 1, the number of this draw in the run from 1, and zeros.
    """

    length: int
    outputs: tuple[int, ...]


Instruction: TypeAlias = Call | Branch | Loop | Draw


@plain_data
class CompiledModel:
    """Each of `mains` takes the inputs, and gives the outputs, in the order of these dicts."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    plans: tuple[Plan, ...]
    #: The values that are the same in every run, by their numbers.
    constants: dict[int, Blob]
    #: Each serves some sizes. A run is that of the first in which every call fits its plan.
    mains: tuple[Block, ...]
