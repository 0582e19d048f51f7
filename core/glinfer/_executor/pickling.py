"""Plans as bytes. They refer to the model's weights, and leave out the formulas that their shaders were made from."""

from __future__ import annotations

import dataclasses
import enum
import io
import math
import pickle
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._plan.steps import Written
from glinfer.backend import Kernel, Step
from glinfer.dtypes import Array, DType
from glinfer.ir import Constant, Depends, Expr, Guards, Primitive, Shape, Size, Sym, Tensor, linear
from glinfer.ir.graph import Recipe
from glinfer.ir.node import intern

#: A constant with no recipe, such as the result of a node that was folded on the host, is written out whole.
_MAX_DATA_BYTES = 1 << 24


def dumps(plan: object, weights: Sequence[Constant]) -> bytes:
    """Raises if it has a part that cannot be written."""
    file = io.BytesIO()
    _Pickler(file, weights).dump(plan)
    return file.getvalue()


def loads(data: bytes, weights: Sequence[Constant], packages: Collection[str]) -> Any:
    """Of `packages` it takes only classes of plain data, and of anything else nothing."""
    return _Unpickler(data, weights, packages).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, weights: Sequence[Constant]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = {id(weight): position for position, weight in enumerate(weights)}
        self._room = _MAX_DATA_BYTES

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return _expr, (value.op, value.dtype, value.args, value.value, value.low, value.high)
        if isinstance(value, Tensor):
            is_fixed = value.depends == Depends.NOTHING or isinstance(value.source, Constant)
            source = value.source if is_fixed else None
            return _tensor, (value.shape, value.dtype, source, value.depends, value.origin)
        if isinstance(value, Step):
            return _step, (value.kernel.name, value.inputs, value.output, value.origin)
        if isinstance(value, Constant):
            return self._reduce_constant(value)
        if isinstance(value, np.dtype):
            return dtypes.from_onnx, (dtypes.to_onnx(value),)
        if isinstance(value, np.generic):
            return _scalar, (value.tobytes(), value.dtype)
        return NotImplemented

    def _reduce_constant(self, constant: Constant) -> Any:
        if isinstance(constant.read, Recipe):
            return _made, (constant.read,)
        self._room -= math.prod(constant.shape) * constant.dtype.itemsize
        if self._room < 0:
            raise pickle.PicklingError("it holds too much data")
        array = np.asarray(constant.read(), constant.dtype)
        data = array.ravel().tolist() if array.dtype == dtypes.STRING else array.tobytes()
        return _constant, (constant.key, constant.shape, constant.dtype, data)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, weights: Sequence[Constant], packages: Collection[str]) -> None:
        super().__init__(io.BytesIO(data))
        self._weights, self._packages = weights, packages

    def persistent_load(self, position: int) -> Constant:
        return self._weights[position]

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in self._packages and name.isidentifier():
            found = super().find_class(module, name)
            if found in _MAKERS or (isinstance(found, type) and found.__module__ == module and _is_data(found)):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a plan")


def _is_data(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum | Exception | Guards | Sym)


def _expr(op: str, dtype: DType, args: tuple[Expr, ...], value: Any, low: Size, high: Size) -> Expr:
    """The very node that planning makes, so that a weight folds to the same key. It has no symbols."""
    if op == "index":
        return linear(zip(args, value[0], strict=True), value[1])
    key: Hashable = value
    if op == "const":
        key = value.tobytes()
    elif op == "load":
        key = id(value)
    elif op == "variable":
        key = value, high + 1
    return intern(op, dtype, args, value, key, lambda: (low, high))


def _tensor(shape: Shape, dtype: DType, source: Primitive | None, depends: Depends, origin: tuple[str, ...]) -> Tensor:
    tensor = Tensor(shape, dtype, source or Written())
    tensor.depends, tensor.origin = depends, origin
    return tensor


def _step(kernel: str, inputs: tuple[Tensor, ...], output: Tensor, origin: tuple[str, ...]) -> Step:
    step = Step(None, Kernel(kernel, Primitive, ()), output, origin)
    vars(step)["inputs"] = inputs
    return step


def _made(recipe: Recipe) -> Constant:
    return recipe.constant()


def _constant(key: str, shape: tuple[int, ...], dtype: DType, data: bytes | list[Any]) -> Constant:
    array: Array = (np.frombuffer(data, dtype) if isinstance(data, bytes) else np.array(data, dtype)).reshape(shape)
    return Constant(key, shape, dtype, lambda: array)


def _scalar(data: bytes, dtype: DType) -> Any:
    return np.frombuffer(data, dtype)[0]


_MAKERS = (_expr, _tensor, _step, _made, _constant, _scalar, dtypes.from_onnx)
