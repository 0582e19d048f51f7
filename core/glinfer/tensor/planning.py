"""Annotations for the inputs whose values an operator needs while it is planned."""

from typing import Annotated, TypeAlias

from glinfer.dtypes import Array
from glinfer.ir.sizes import Size

#: An integer tensor, flattened. Its values may be symbolic sizes, so the plan serves other values too.
Ints: TypeAlias = Annotated[tuple[Size, ...], "ints"]
#: An integer tensor of one element, which may be a symbolic size.
Int: TypeAlias = Annotated[Size, "int"]
#: Any tensor, as a NumPy array. The plan serves only these values.
Known: TypeAlias = Annotated[Array, "known"]
