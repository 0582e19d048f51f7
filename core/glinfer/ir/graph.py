"""Tensors, and the sources that every backend knows: inputs, constants, Map and Reduce."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array, DType
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import expr as ex
from glinfer.ir.index import fixed_value, variables
from glinfer.ir.node import Arithmetic, Expr, post_order
from glinfer.ir.sizes import Shape, Size, Sym, is_empty, lower_bound, product, same_size, upper_bound

ReduceOp: TypeAlias = Literal["add", "mul", "min", "max"]
_SMALL_BYTES = 4096


class Depends(enum.IntEnum):
    """What a tensor's values can change with."""

    NOTHING = 0
    SIZES = 1
    DATA = 2


class Values(Protocol):
    """What a primitive is evaluated with."""

    size: Callable[[Size], int]

    def of(self, tensor: Tensor) -> Array:
        """The elements of an operand, in its compute type."""


@dataclass(frozen=True, eq=False)
class Primitive:
    """How a tensor is computed. A kernel set may add its own: a frozen dataclass with `eq=False`."""

    #: Whether a kernel reads each operand element about once, so that arithmetic can fuse into its loads.
    reads_once: ClassVar[bool] = False

    @functools.cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The tensors that it reads, each once."""
        found: list[Tensor] = []
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, Expr):
                found += [load.value for load in ex.loads(value)]
        return tuple(dict.fromkeys(found))

    def expand(self) -> Tensor:
        """The same result from simpler primitives, for a backend with no kernel for this one."""
        raise UnsupportedError(f"this backend has no kernel for {type(self).__name__}")

    def evaluate(self, values: Values) -> Array | None:
        """The result in NumPy, or None to have the expansion evaluated."""
        return None

    def flops_each(self) -> Size:
        """For a kernel set's own primitive: the arithmetic for each element of its result, as a profile shows it."""
        return 0

    def fuses_prologue(self, operand: Tensor) -> bool:
        """Whether cheap arithmetic on an operand should be repeated in the kernel's loads, and not stored first."""
        return False


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    """Data that arrives with each run. `peek` gives its values now, and makes them part of the guards."""

    name: str
    peek: Callable[[], Array]


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    """Data known at load. Equal keys mean equal data. `read` may compute it, so a large one is not kept."""

    key: str
    shape: tuple[int, ...]
    dtype: DType  # as it is stored, which may be narrower or wider than its tensor's
    read: Callable[[], Array]

    @staticmethod
    def of(array: Array) -> Constant:
        data = repr(array.tolist()).encode() if array.dtype == dtypes.STRING else array.tobytes()
        key = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + data).hexdigest()
        return Constant(key, array.shape, array.dtype, lambda: array)

    @functools.cached_property
    def bounds(self) -> tuple[int, int] | None:
        if self.dtype not in (dtypes.INT32, dtypes.INT64) or 0 in self.shape:
            return None
        array = self.read()
        return int(array.min()), int(array.max())


@dataclass(frozen=True, eq=False)
class Map(Primitive):
    """Each element is `body`, at the element's `axes`."""

    reads_once = True
    axes: tuple[Expr, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class Reduce(Primitive):
    """Each element combines `body` over all of the `inner` indices, which run over `extents`."""

    reads_once = True
    op: ReduceOp
    axes: tuple[Expr, ...]
    inner: tuple[Expr, ...]
    extents: Shape
    body: Expr


class Tensor(Arithmetic):
    """A value in a plan. Operators broadcast as in NumPy, and `x[i, j]` is one element, an `Expr`."""

    __slots__ = (
        "_extends", "_is_declared", "_must_round", "bounds", "depends", "dtype", "known", "literal_reads", "origin",
        "pinned", "shape", "size", "source",
    )  # fmt: skip

    def __init__(self, shape: Iterable[Size], dtype: DType, source: Primitive) -> None:
        self.shape: Shape = tuple(n if isinstance(n, Sym) else n.__index__() for n in shape)
        if any(n < 0 for n in self.shape):
            raise ModelError(f"a tensor cannot have the shape {list(self.shape)}")
        self.dtype, self.source, self.size = dtype, source, product(self.shape)
        self.origin: tuple[str, ...] = ()  # the nodes that it came from
        self.pinned = False  # whether it must lie in memory, row-major
        self.known: Array | None = None  # its planning-time values, once they were asked for
        self.literal_reads = 0  # how many times an element's value was taken in the place of a load
        self._must_round = False  # whether it is a half float that may not stay as wide as it was computed
        self._is_declared = False  # whether it is a node's result, and so may lose all that its type cannot hold
        self._extends: Any = None  # the Extension that it equals, if it is a cache with new positions at its end
        self.bounds: tuple[Size, Size] | None = None
        if isinstance(source, Map):
            self.bounds = source.body.low, source.body.high
        elif isinstance(source, Constant):
            self.bounds = source.bounds
        self.depends = Depends.DATA if isinstance(source, Input) else _depends(self.shape, source)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{type(self.source).__name__}<{self.dtype}{list(self.shape)}>"

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a tensor cannot be iterated")

    def __getitem__(self, key: Any) -> Expr:
        key = key if isinstance(key, tuple | list) else (key,)
        if len(key) != self.ndim:
            raise ModelError(f"expected a tensor of rank {len(key)}, but it has the shape {list(self.shape)}")
        indices = tuple(map(_position, key, self.shape))
        if self.dtype.kind not in "biuf" and dtypes.compute_type(self.dtype) == self.dtype:
            raise UnsupportedError(f"a kernel cannot read {'strings' if self.dtype.kind == 'O' else self.dtype}")
        if is_empty(self.size):
            return ex.as_expr(0, self.dtype)
        if isinstance(self.source, Constant) and self.source.dtype.itemsize * self.size <= _SMALL_BYTES:
            position = [0 if n == 1 else fixed_value(i) for i, n in zip(indices, self.shape, strict=True)]
            if all(isinstance(i, int) and 0 <= i < n for i, n in zip(position, self.source.shape, strict=True)):
                self.literal_reads += 1
                return ex.as_expr(self.source.read()[tuple(position)], self.dtype)
        return ex.load(self, indices)

    def become(self, other: Tensor) -> None:
        """Take the definition of an equal tensor, which must not depend on this one. For passes."""
        label_new([other], self.origin)
        pinned, self.source = other.pinned, other.source
        if not isinstance(other.source, Map | Constant) or pinned:
            axes = variables(self.shape)
            self.source = Map(axes, other[axes])

    def _apply(self, op: str, *operands: Any) -> Tensor:
        lifted = (constant(x) if isinstance(x, np.ndarray) and x.ndim else x for x in operands)
        return elementwise(functools.partial(ex.apply, op), *lifted)


def _position(index: Any, extent: Size) -> Expr:
    if isinstance(index, slice):
        raise TypeError("x[...] is one element: take a range with T.narrow")
    return ex.as_index(index + extent if type(index) is int and index < 0 else index)


def parameters(shape: Shape, source: Primitive) -> list[Any]:
    """The sizes of a tensor and the fields of its primitive, with the items of those that are tuples."""
    values = [*shape, *(getattr(source, field.name) for field in fields(source))]
    return values + [item for value in values if isinstance(value, tuple) for item in value]


def _depends(shape: Shape, source: Primitive) -> Depends:
    if type(source) is Map and not source.body.symbolic and Sym not in map(type, shape):  # nearly every tensor
        return max([x.depends for x in source.operands], default=Depends.NOTHING)
    values = parameters(shape, source)
    symbolic = any(isinstance(value, Sym) or (isinstance(value, Expr) and value.symbolic) for value in values)
    return max([Depends.SIZES if symbolic else Depends.NOTHING, *(x.depends for x in source.operands)])


def topological(roots: Iterable[Tensor]) -> list[Tensor]:
    """All the tensors that the roots need, each after its operands."""
    return post_order(roots, lambda tensor: tensor.source.operands)


def label_new(roots: Iterable[Tensor], origin: tuple[str, ...]) -> list[Tensor]:
    """Give an origin to the tensors that have none yet, and return those."""
    fresh = post_order((x for x in roots if not x.origin), lambda x: [y for y in x.source.operands if not y.origin])
    for tensor in fresh:
        tensor.origin = origin
    return fresh


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    """A tensor of known data."""
    source = value if isinstance(value, Constant) else Constant.of(np.asarray(value, dtype))
    return Tensor(source.shape, dtype or source.dtype, source)


def map_(shape: Sequence[Size], element: Callable[..., Any], dtype: DType | None = None) -> Tensor:
    """The tensor whose element at each index is `element(*index)`.

    `dtype` converts the element, but does not round it to a narrow float: `cast` does that.
    """
    empty = is_empty(product(shape))
    axes = variables([2] * len(shape) if empty else shape)
    body = ex.as_expr(element(*axes), dtype and dtypes.compute_type(dtype))
    dtype = dtype or stored_type(body)
    if empty:
        axes, body = variables([1] * len(shape)), ex.as_expr(0, body.dtype)
    return Tensor(shape, dtype, Map(axes, body))


def stored_type(body: Expr) -> DType:
    """The type of a tensor of `body`: moved data keeps its type, and so does arithmetic on half floats."""
    if body.op == "load":
        moved: DType = body.value.dtype
        return moved
    if body.dtype == dtypes.FLOAT32:
        read: set[DType] = {load.value.dtype for load in ex.loads(body) if load.dtype == dtypes.FLOAT32}
        if read in ({dtypes.FLOAT16}, {dtypes.BFLOAT16}):
            return read.pop()
    return body.dtype


def identity_of(op: ReduceOp, dtype: DType) -> Expr:
    """The value that a reduction starts from."""
    if op in ("add", "mul"):
        return ex.const(op == "mul", dtype)
    extremes = (-np.inf, np.inf) if dtype.kind == "f" else dtypes.integer_range(dtype)
    return ex.const(np.array(extremes[op == "min"], dtype), dtype)


def reduce_(op: ReduceOp, shape: Sequence[Size], extents: Sequence[Size], element: Callable[..., Any]) -> Tensor:
    """The tensor that combines `element(index, inner)` over all `inner` indices. Both are tuples."""
    if op not in ("add", "mul", "min", "max"):
        raise ValueError(f"a reduction is add, mul, min or max, not {op!r}")
    if is_empty(product(shape) * product(extents)):
        body = ex.as_expr(element(variables([2] * len(shape)), variables([2] * len(extents), "r")))
        return map_(shape, lambda *_: identity_of(op, body.dtype), stored_type(body))
    if same_size(product(extents), 1):
        return map_(shape, lambda *index: element(index, variables([1] * len(extents))))
    axes, inner = variables(shape), variables(extents, "r")
    body = ex.as_expr(element(axes, inner))
    tensor = Tensor(shape, stored_type(body), Reduce(op, axes, inner, tuple(extents), body))
    if op in ("min", "max") and body.dtype.kind in "iu":
        tensor.bounds = lower_bound(body.low), upper_bound(body.high)
    return tensor


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            # Symbols are compared with each other before they are with 1, so a guard on 1 means a real broadcast.
            if same_size(extent, 1):
                continue
            if same_size(result[axis], 1):
                result[axis] = extent
            elif extent == result[axis]:
                result[axis] = result[axis] if isinstance(extent, Sym) else extent
            elif result[axis] == 1:
                result[axis] = extent
            elif extent != 1:
                raise ModelError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def broadcast_load(x: Tensor, index: Sequence[Expr]) -> Expr:
    """The element of x at an index of a shape that x broadcasts to."""
    return x[[0 if _is_broadcast(n, i) else i for n, i in zip(x.shape, index[len(index) - x.ndim :], strict=True)]]


def _is_broadcast(extent: Size, index: Expr) -> bool:
    if isinstance(extent, Sym) and isinstance(index, Expr) and (same_size(index.high, 0) or index.high < extent):
        return False
    return extent == 1


def elementwise(function: Callable[..., Any], *operands: Any, dtype: DType | None = None) -> Tensor:
    """Apply a function of scalars across tensors, which broadcast. Other operands pass through."""

    def element(*index: Expr) -> Any:
        return function(*(broadcast_load(x, index) if isinstance(x, Tensor) else x for x in operands))

    tensors = [x for x in operands if isinstance(x, Tensor)]
    result = map_(broadcast_shape(*(x.shape for x in tensors)), element, dtype)
    floats = {x.dtype for x in tensors if dtypes.is_float(x.dtype)}
    if dtype is None and result.dtype == dtypes.FLOAT32 and floats in ({dtypes.FLOAT16}, {dtypes.BFLOAT16}):
        result.dtype = floats.pop()
    return result
