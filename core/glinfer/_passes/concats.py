"""A concatenation that extends an earlier one, as in DenseNet, reads that one in place of its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glinfer import ir
from glinfer import tensor as T
from glinfer._passes.graphs import readers_of
from glinfer.ir import Map, Tensor


@dataclass
class _Prefix:
    """A sequence of parts: the concatenation of exactly those, if there is one, and the sequences that extend it."""

    whole: Tensor | None = None
    longer: dict[Tensor, "_Prefix"] = field(default_factory=dict)


def extend_concats(outputs: Sequence[Tensor]) -> None:
    tensors = ir.topological(outputs)
    axes = {tensor: axis for tensor in tensors if (axis := _joined_axis(tensor)) is not None}
    readers = readers_of(tensors)
    # A long concatenation is a tree of short ones. Only its root is read by anything else.
    branches = {x for x, axis in axes.items() if all(axes.get(reader) == axis for reader in readers[x])}
    prefixes: dict[int, _Prefix] = {}
    for tensor, axis in axes.items():
        if tensor in branches:
            continue
        parts, prefix = _parts(tensor, branches), prefixes.setdefault(axis, _Prefix())
        shortest = parts
        for count, part in enumerate(parts, 1):
            prefix = prefix.longer.setdefault(part, _Prefix())
            if prefix.whole is not None:
                shortest = [prefix.whole, *parts[count:]]
        if 1 < len(shortest) < len(parts):
            tensor.become(T.concat(shortest, axis))
        prefix.whole = tensor


def _joined_axis(tensor: Tensor) -> int | None:
    """The axis along which a tensor is the concatenation of its operands, if it is."""
    source, parts = tensor.source, tensor.source.operands
    if not isinstance(source, Map) or source.body.op != "where" or len(parts) < 2 or parts[0].ndim != tensor.ndim:
        return None
    axis = next((n for n, size in enumerate(parts[0].shape) if not ir.same_size(size, tensor.shape[n])), None)
    if axis is None or any(part.ndim != tensor.ndim or part.dtype != tensor.dtype for part in parts):
        return None
    if not all(ir.same_shape(part.shape, T.replaced(tensor.shape, axis, part.shape[axis])) for part in parts):
        return None
    rebuilt = T.concat(parts, axis)
    is_same = isinstance(rebuilt.source, Map) and rebuilt.source.body is source.body
    return axis if is_same and ir.same_shape(rebuilt.shape, tensor.shape) else None


def _parts(root: Tensor, branches: set[Tensor]) -> list[Tensor]:
    parts, pending = [], list(reversed(root.source.operands))
    while pending:
        tensor = pending.pop()
        if tensor in branches:
            pending += reversed(tensor.source.operands)
        else:
            parts.append(tensor)
    return parts
