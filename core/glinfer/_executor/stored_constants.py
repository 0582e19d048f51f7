"""A cached plan's constants, as the model's initializers and the recipes that fold and pack them.

They are the rows of a table. Each row is a tuple that starts with its kind, and refers to earlier rows by `Row`.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._plan.folding import Folded
from glinfer.dtypes import Array, DType
from glinfer.ir import Constant, Expr, Map, Reduce, Size, Tensor, linear, post_order
from glinfer.ir.node import intern
from glinfer.ir.recipes import BitFields, Converted, Joined, Recipe
from glinfer.program import Blob, plain_data

#: A constant with no recipe, such as the result of a node that was folded on the host, is written out whole.
_MAX_DATA_BYTES = 1 << 24
_PRIMITIVES = Map, Reduce, T.MatMul, T.Conv, T.Softmax, T.Norm, T.Attention, T.Scan, T.Sort, T.Scatter
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Folded, Converted, BitFields, Joined, *_PRIMITIVES)}


@plain_data
class Row:
    number: int


@plain_data
class Table:
    rows: tuple[tuple[Any, ...], ...]
    constants: tuple[Row, ...]


def describe(constants: Sequence[Blob], initializers: Sequence[Constant]) -> Table:
    """Raises a ValueError if the constants need too much data of their own."""
    positions = {initializer: position for position, initializer in enumerate(initializers)}
    rows: dict[Any, tuple[Any, ...]] = {}

    def parts(item: Any) -> Iterator[Any]:
        rows[item] = (
            ("initializer", positions[item]) if isinstance(item, Constant) and item in positions else _row(item)
        )
        return _objects_in(rows[item])

    numbers = {item: number for number, item in enumerate(post_order(list[Any](constants), parts))}
    if sum(math.prod(x.shape) * x.dtype.itemsize for x, row in rows.items() if row[0] == "data") > _MAX_DATA_BYTES:
        raise ValueError("its constants hold too much data")

    def numbered(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(numbered, value))
        return Row(numbers[value]) if _has_a_row(value) else value

    table = [(*rows[x], _data_of(x.read())) if rows[x][0] == "data" else numbered(rows[x]) for x in numbers]
    return Table(tuple(table), numbered(tuple(constants)))


def restore(table: Table, initializers: Sequence[Constant]) -> tuple[Constant, ...]:
    """The constants again. They get the keys that planning would give them, so all plans share their weights."""
    made: list[Any] = []

    def resolved(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(resolved, value))
        return made[value.number] if type(value) is Row else value

    for kind, *fields in map(resolved, table.rows):
        if kind == "initializer":
            made.append(initializers[fields[0]])
        elif kind == "recipe":
            made.append(fields[0].constant())
        else:
            made.append({"data": _constant, "expression": _expression, "tensor": Tensor, **_CLASSES}[kind](*fields))
    constants: tuple[Constant, ...] = resolved(table.constants)
    return constants


def _row(item: Any) -> tuple[Any, ...]:
    if isinstance(item, Constant):
        recipe = getattr(item.read, "__wrapped__", item.read)
        return ("recipe", recipe) if isinstance(recipe, Recipe) else ("data", item.key, item.shape, item.dtype)
    if isinstance(item, Tensor):
        return "tensor", item.shape, item.dtype, item.source
    if isinstance(item, Expr):
        value = item.value.tobytes() if item.op == "const" else item.value
        return "expression", item.op, item.dtype, item.args, value, item.low, item.high
    if _CLASSES.get(type(item).__name__) is not type(item):
        raise ValueError(f"a {type(item).__name__} cannot be stored")
    return type(item).__name__, *(getattr(item, field.name) for field in dataclasses.fields(item))


def _has_a_row(value: Any) -> bool:
    return isinstance(value, Tensor | Expr) or dataclasses.is_dataclass(value)


def _objects_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _objects_in(item)
    elif _has_a_row(value):
        yield value


def _data_of(array: Array) -> bytes | tuple[str, ...]:
    return tuple(array.ravel().tolist()) if array.dtype == dtypes.STRING else array.tobytes()


def _constant(key: str, shape: tuple[int, ...], dtype: DType, data: bytes | tuple[str, ...]) -> Constant:
    array: Array = (np.frombuffer(data, dtype) if isinstance(data, bytes) else np.array(data, dtype)).reshape(shape)
    return Constant(key, shape, dtype, lambda: array)


def _expression(op: str, dtype: DType, args: tuple[Expr, ...], value: Any, low: Size, high: Size) -> Expr:
    """The very node that was stored. The IR's own constructors might simplify it, and so change a weight's key."""
    if op == "index":
        return linear(zip(args, value[0], strict=True), value[1])
    key: Hashable = value
    if op == "const":
        value = np.frombuffer(value, dtype)[0]
    elif op == "load":
        key = id(value)
    elif op == "variable":
        key = value, high + 1
    return intern(op, dtype, args, value, key, lambda: (low, high))
