"""Range checks of indices. Each is settled while planning, or made in every run, whether or not its load survives."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from glinfer import tensor as T
from glinfer.errors import GlinferError, InputError
from glinfer.ir import Depends, Input, Map, Sym, Tensor, at_most, flatten, hint, is_empty, same_size, size_key
from glinfer.ir.graph import label_new
from glinfer.ir.known import known_values
from glinfer.tensor.views import RangeCheck, check_range, collecting_checks

#: Up to this many indices, reading them all back costs less than reducing them first.
_READ_BACK_ELEMENTS = 1 << 16


@dataclass
class RangeChecks:
    """The checks that the nodes of one plan have asked for."""

    asked: list[RangeCheck] = field(default_factory=list)

    @contextlib.contextmanager
    def of_node(self, label: str) -> Iterator[int]:
        """Collect a node's checks, which begin at the position given. They are dropped if it is not lowered."""
        start = len(self.asked)
        try:
            with collecting_checks(self.asked):
                yield start
        except Exception:
            del self.asked[start:]
            raise
        self.asked[start:] = [replace(check, label=check.label or label) for check in self.asked[start:]]

    @contextlib.contextmanager
    def blaming_indices(self) -> Iterator[None]:
        """A bad index is clamped while planning. If a later node then fails, report the index."""
        try:
            yield
        except GlinferError:
            for check in self.asked:
                if check.values.depends == Depends.SIZES:  # a size may have been used without reading its tensor
                    known_values(check.values)
            self.settle()
            raise

    def settle(self) -> None:
        """Check now the indices whose values planning has used. The plan's guards then stand for those checks."""
        for check in self.asked:
            if check.label and (known := check.values.known) is not None:
                numbers = [n for n in known.flat if not isinstance(n, Sym)]
                ends = [min(numbers), max(numbers)] if numbers else []
                try:
                    for index in (*ends, *(n for n in known.flat if isinstance(n, Sym))):
                        check_range(index, index, check.low, check.high)
                except InputError as error:
                    raise InputError(f"{check.label}: {error}") from None

    def for_each_run(self) -> list[RangeCheck]:
        """The checks that are not settled: of an input on the host, or else of what the device reads back."""
        self.settle()
        distinct: dict[object, RangeCheck] = {}
        for check in self.asked:
            if check.values.known is None:
                values = _unwrapped(check.values)
                distinct.setdefault(
                    (id(values), size_key(check.low), size_key(check.high)), replace(check, values=values)
                )
        return list(map(_reduced, distinct.values()))


def _reduced(check: RangeCheck) -> RangeCheck:
    """The same check of only the least and the greatest index, if the device would have many to read back."""
    if isinstance(check.values.source, Input) or hint(check.values.size) <= _READ_BACK_ELEMENTS:
        return check
    least, greatest = (T.reduce_axes(op, T.reshape(check.values, [-1]), [0], keepdims=True) for op in ("min", "max"))
    if is_empty(check.values.size):
        return check
    ends = T.narrow(T.concat([least, greatest], 0), 0, 0, 2 * at_most(1, check.values.size))
    label_new([ends], (check.label,))
    return replace(check, values=ends)


def _unwrapped(tensor: Tensor) -> Tensor:
    """The tensor behind any reshapes."""
    while isinstance(tensor.source, Map) and (body := tensor.source.body).op == "load":
        reshaped = flatten(body.args, body.value.shape) is flatten(tensor.source.axes, tensor.shape)
        if not reshaped or not same_size(body.value.size, tensor.size):
            break
        tensor = body.value
    return tensor
