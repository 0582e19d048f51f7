"""Constant folding. A folded constant is named by how it was made, so that plans share it on the device."""

import dataclasses
import functools
import hashlib
import uuid
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.ir import Constant, Expr, Map, Tensor, post_order, topological, walk
from glinfer.ir.interpret import Interpreter
from glinfer.ir.recipes import Recipe

_ALWAYS_FOLDED_BYTES = 4096


def fold(root: Tensor) -> Constant:
    """The constant that a tensor equals. It is computed when it is read."""
    types: dict[Tensor, dtypes.DType] = {}
    for tensor in topological([root]):
        types[tensor] = _storage_type(tensor, types)
    # The recipe must not hold the root, which will hold it.
    return Folded(Tensor(root.shape, root.dtype, root.source), types[root]).constant()


@dataclasses.dataclass(frozen=True, eq=False)
class Folded(Recipe):
    """The value of a tensor that depends on constants alone."""

    definition: Tensor
    dtype: dtypes.DType

    def __call__(self) -> dtypes.Array:
        return Interpreter().evaluate(self.definition).astype(self.dtype, copy=False)

    def constant(self) -> Constant:
        root = self.definition
        keys: dict[Tensor, str] = {}
        for tensor in topological([root]):
            keys[tensor] = tensor.source.key if isinstance(tensor.source, Constant) else _key(tensor, keys)
        read = functools.cache(self) if root.size <= _ALWAYS_FOLDED_BYTES else self
        return Constant(keys[root], tuple(map(int, root.shape)), self.dtype, read)


class FoldingPolicy:
    """Folds unless that would widen quantized weights, spell out a broadcast, or undo a kernel's layout."""

    def __init__(self) -> None:
        self._types: dict[Tensor, dtypes.DType] = {}
        self._source_bits: dict[Tensor, int] = {}
        self._widens: dict[Tensor, bool] = {}
        self._views_a_layout: dict[Tensor, bool] = {}

    def wants(self, root: Tensor) -> bool:
        for tensor in post_order([root], lambda x: () if x in self._types else x.source.operands):
            if tensor not in self._types:
                self._measure(tensor)
        if self._views_a_layout[root] and not root.pinned:
            return False
        bits = self._bits(root)
        if bits <= max(8 * _ALWAYS_FOLDED_BYTES, 1.1 * self._source_bits[root]) or not isinstance(root.source, Map):
            return True
        return root.pinned and not self._widens[root]

    def _measure(self, tensor: Tensor) -> None:
        operands = tensor.source.operands
        self._types[tensor] = dtype = _storage_type(tensor, self._types)
        own = self._bits(tensor)
        from_data = not isinstance(tensor.source, Map)
        self._source_bits[tensor] = own if from_data else min(own, sum(self._source_bits[x] for x in operands))
        widened = (x for x in operands if _width(self._types[x]) < _width(dtype) and 16 * x.size >= tensor.size)
        self._widens[tensor] = any(True for _ in widened) or any(self._widens[x] for x in operands)
        moved = _moved(tensor)
        self._views_a_layout[tensor] = len(operands) == 1 and any(x.pinned or self._views_a_layout[x] for x in moved)

    def _bits(self, tensor: Tensor) -> int:
        return int(tensor.size) * _width(self._types[tensor])


def _width(dtype: dtypes.DType) -> int:
    if dtypes.is_integer(dtype):
        low, high = dtypes.integer_range(dtype)
        return (high - low).bit_length()
    return 8 * dtype.itemsize


def _moved(tensor: Tensor) -> set[Tensor]:
    """The tensors that its elements are taken from, if all of them are only moved, or are zeros."""
    if not isinstance(tensor.source, Map):
        return set()
    nodes = post_order([tensor.source.body], lambda node: node.args[1:] if node.op == "where" else ())
    if all(node.op in ("load", "where") or (node.op == "const" and node.value == 0) for node in nodes):
        return {node.value for node in nodes if node.op == "load"}
    return set()


def _storage_type(tensor: Tensor, known: dict[Tensor, dtypes.DType]) -> dtypes.DType:
    """Data that was only moved keeps its narrow type. Arithmetic is kept as wide as it was computed."""
    source = tensor.source
    if isinstance(source, Constant):
        return source.dtype
    if len(types := {known[x] for x in _moved(tensor)}) == 1:
        return types.pop()
    return dtypes.compute_type(tensor.dtype)


def _key(tensor: Tensor, keys: dict[Tensor, str]) -> str:
    parts = [_text(getattr(tensor.source, field.name), keys) for field in dataclasses.fields(tensor.source)]
    return hashlib.sha256(repr((type(tensor.source), tensor.shape, tensor.dtype.type, parts)).encode()).hexdigest()


def _text(value: Any, keys: dict[Tensor, str]) -> Any:
    if isinstance(value, Tensor):
        return keys[value]
    if isinstance(value, tuple | list):
        return [_text(item, keys) for item in value]
    if isinstance(value, Expr):
        numbers = {node: n for n, node in enumerate(walk(value))}
        return [
            (node.op, node.dtype.num, _text(node.value, keys), [numbers[arg] for arg in node.args]) for node in numbers
        ]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    # A plugin's primitive may have a field of any type, whose repr need not show all of it.
    return value if isinstance(value, int | float | str | np.dtype | None) else uuid.uuid4()
