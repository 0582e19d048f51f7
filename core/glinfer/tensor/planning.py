"""What an operator can ask for while it is planned: the values of its inputs, and a warning."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Annotated, TypeAlias

from glinfer.dtypes import Array
from glinfer.ir.sizes import Size

#: An integer tensor, flattened. Its values may be symbolic sizes, so the plan serves other values too.
Ints: TypeAlias = Annotated[tuple[Size, ...], "ints"]
#: An integer tensor of one element, which may be a symbolic size.
Int: TypeAlias = Annotated[Size, "int"]
#: Any tensor, as a NumPy array. The plan serves only these values.
Known: TypeAlias = Annotated[Array, "known"]

_warnings: ContextVar[list[str]] = ContextVar("warnings")


def warn(message: str) -> None:
    """Add a warning to the plan being made. It is logged by each session that uses the plan, also from the cache."""
    _warnings.get().append(message)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """A list that gets the warnings of the operators that are lowered meanwhile."""
    messages: list[str] = []
    token = _warnings.set(messages)
    try:
        yield messages
    finally:
        _warnings.reset(token)
