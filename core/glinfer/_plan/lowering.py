"""Lowers nodes to primitives, through their contracts."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from glinfer import dtypes
from glinfer._frontend import schemas
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.tensors import MAX_RANK
from glinfer._plan.checks import RangeChecks
from glinfer._plan.folding import fold
from glinfer._plan.padding import Padding
from glinfer._plan.rounding import require_rounding
from glinfer._registry import Registry
from glinfer.backend import Device
from glinfer.contracts import NodeInfo, Subgraph
from glinfer.errors import BackendError, GlinferError, ModelError, PluginError, UnsupportedError
from glinfer.ir import Constant, Depends, Size, Tensor, current, post_order, upper_bound
from glinfer.ir.graph import constant, label_new, map_
from glinfer.ir.known import known_array, known_values
from glinfer.ir.sizes import CountNeededError, NeedsRunError, is_counted
from glinfer.tensor.views import RangeCheck

#: Gives the value of a name: a Tensor, a list of them (a sequence), or None (an empty optional).
Lookup = Callable[[str], Any]
#: Indices are 32 bits wide.
_MAX_ELEMENTS = 2**31 - 1
#: The most that a node may make out of a few numbers, as ConstantOfShape, Expand, Tile and Range do.
_MAX_GENERATED_BYTES = 2**30
_MAX_GROWTH = 16


class NeedsHostError(Exception):
    """A node cannot be computed on the device. The message says why."""


class RefusedError(NeedsHostError):
    """The node has a lowering, but the device cannot compute it exactly."""


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Name the node in whatever goes wrong."""
    try:
        yield
    except GlinferError as error:
        if not getattr(error, "node", None):
            error.node = node.label  # type: ignore[attr-defined]
            error.args = (f"{node.label}: {error}",)
        raise
    except MemoryError as error:
        raise BackendError(f"{node.label}: the host is out of memory: {error}") from error
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{node.label} cannot take its inputs and attributes: {error!r}") from error


def signature_of(inputs: Sequence[Any]) -> schemas.Signature:
    return tuple((x.dtype, len(x.shape)) if hasattr(x, "dtype") else None for x in inputs)


def body_of(node: Node, inputs: Sequence[Any]) -> Graph | None:
    key = "body", signature_of(inputs)
    if key not in node.memo:
        node.memo[key] = schemas.function_body(node, key[1])
    body: Graph | None = node.memo[key]
    return body


def call_body(node: Node, body: Graph, inputs: Sequence[Any], call: Callable[..., list[Any]]) -> list[Any]:
    """Call a function body, which has all of its inputs and only the outputs that the node names."""
    results = iter(call(*inputs, *[None] * (len(body.inputs) - len(inputs))))
    return [next(results, None) if name else None for name in node.outputs]


def bind_node(
    node: Node,
    wrap: Callable[[Graph], Subgraph],
    compute: Callable[..., Any],
    options: Mapping[str, Any],
    draw: Callable[[], Any] | None = None,
    count: Callable[..., Size] | None = None,
) -> tuple[dict[str, Any], Callable[[], NodeInfo]]:
    """The attributes and the NodeInfo for a contract, with graphs made callable by `wrap`."""

    def info() -> NodeInfo:
        state = node.memo.setdefault("state", {})
        return NodeInfo(node.opset, tuple(map(bool, node.outputs)), compute, options, state, draw, count)

    return {name: wrap(value) if isinstance(value, Graph) else value for name, value in node.attributes.items()}, info


@dataclass(eq=False)
class Part(Node):
    """A share of a control operator's work: a function of tensors, in the place of a contract."""

    function: Callable[..., Any] = field(kw_only=True)


def part_of(node: Node, function: Callable[..., Any], arity: int, settings: Mapping[str, Any]) -> Graph:
    """The graph that applies a function of tensors on behalf of a node."""
    key = "part", function, arity, *settings.items()
    if key not in node.memo:
        inputs, outputs = tuple(f"operand {n}" for n in range(arity)), ("result",)
        identity = node.proto, node.imports, node.label, node.op_type, node.domain, node.opset
        part = Part(*identity, inputs, outputs, {}, inputs, function=functools.partial(function, **settings))
        node.memo[key] = Graph(onnx.GraphProto(), inputs, outputs, {}, (part,))
    graph: Graph = node.memo[key]
    return graph


def _compute_in_line(function: Callable[..., Any], *values: Any, **settings: Any) -> Any:
    return function(*(constant(x) if isinstance(x, np.ndarray) else x for x in values), **settings)


def planning_value(role: str, value: Any) -> Any:
    """An input or an attribute as `T.Known`, `T.Ints` or `T.Int`."""
    if role == "known":
        return known_array(value) if isinstance(value, Tensor) else np.asarray(value)
    items = (known_values(value) if isinstance(value, Tensor) else np.asarray(value)).ravel().tolist()
    items = [int(item) if isinstance(item, float | bool) else item for item in items]
    if role == "int" and len(items) != 1:
        raise ModelError(f"expected one value, not {len(items)}")
    return items[0] if role == "int" else tuple(items)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


@dataclass(frozen=True)
class _Inlined:
    graph: Graph
    lowering: Lowering
    outer: Lookup

    @property
    def proto(self) -> onnx.GraphProto:
        return self.graph.proto

    def __call__(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))

        def lookup(name: str) -> Any:
            if name not in values:
                own = self.graph.constants.get(name)
                values[name] = self.outer(name) if own is None else constant(own)
            return values[name]

        for node in self.graph.nodes:
            values.update(self.lowering.lower(node, lookup))
        require_rounding(tensors_in([lookup(name) for name in self.graph.outputs if name in self.graph.shared]))
        return [lookup(name) for name in self.graph.outputs]


@dataclass(frozen=True)
class Lowering:
    """Lowers nodes for one device. `fold_on_host` runs a node whose inputs are all known."""

    registry: Registry
    device: Device
    options: Mapping[str, Any]
    fold_on_host: Callable[[Node, list[Any]], list[Any]]
    #: The most that a folded node's inputs may depend on. Folding what depends on sizes ties the plan to them.
    foldable: Depends
    padding: Padding
    #: Gives the input from which random operators count, if the run has one.
    run_counters: Callable[[], Tensor] | None = None
    _draws: Counter[str] = field(default_factory=Counter)
    #: The arithmetic on sizes that the device refuses, and that which follows from it.
    _refused_sizes: set[Tensor] = field(default_factory=set)
    _checks: RangeChecks = field(default_factory=RangeChecks)

    def lower(self, node: Node, lookup: Lookup) -> dict[str, Any]:
        """The node's outputs by name. Raises NeedsRunError or NeedsHostError if it cannot join this plan."""
        inputs = [lookup(name) if name else None for name in node.inputs]
        operands = tensors_in(inputs)
        require_rounding(tensors_in([x for name, x in zip(node.inputs, inputs, strict=True) if name in node.shared]))
        with self._checks.blaming_indices(), blaming(node):
            key = "types", signature_of(inputs)
            if key not in node.memo:
                has_schema = not isinstance(node, Part) and not schemas.local_function(node)
                node.memo[key] = schemas.output_types(node, key[1]) if has_schema else {}
            try:
                with self._checks.of_node(node.label) as first:
                    results = self._expand(node, inputs, lookup)
                    if len(results) < len(node.outputs) and any(node.outputs[len(results) :]):
                        raise NeedsHostError(f"its lowering gives only {len(results)} outputs")
                    named = zip(node.outputs, results, strict=False)
                    outputs = {name: _typed(value, node.memo[key].get(name)) for name, value in named if name}
                    made = tensors_in(list(outputs.values()))
                    if self.padding.counts:
                        made = self._pad(made, operands, first)
                        outputs = {name: _nested(self.padding.for_readers, value) for name, value in outputs.items()}
                    _check_sizes(made, operands)
                    for tensor in made:
                        tensor._is_declared = True
                    self._admit(node, made + [check.values for check in self._checks.asked[first:]])
            except NeedsHostError:
                if any(map(self.padding.involves_count, operands)):
                    raise CountNeededError from None  # the device may yet take it at its true size
                if not self._can_fold(node, operands):
                    raise
                results = self.fold_on_host(node, [_nested(known_array, value) for value in inputs])
                outputs = {name: _nested(constant, x) for name, x in zip(node.outputs, results, strict=False) if name}
        return outputs

    def _expand(self, node: Node, inputs: list[Any], lookup: Lookup) -> list[Any]:
        if isinstance(node, Part):
            return [node.function(*inputs)]
        find = functools.partial(self.registry.operator, node.domain, node.op_type, node.opset)
        wrap = functools.partial(_Inlined, lowering=self, outer=lookup)
        reason = "it is computed in NumPy"
        if not schemas.local_function(node):
            if contract := find("lowering"):
                draw = functools.partial(self._draw, node)
                count = self.padding.count if self.device.reads_counts else None
                bound = bind_node(node, wrap, _compute_in_line, self.options, draw, count)
                try:
                    return contract._invoke(inputs, *bound, planning_value)
                except UnsupportedError as error:
                    reason = str(error)
            if find("control"):
                raise NeedsRunError
            if host := find("host"):
                raise NeedsHostError(reason if contract or not host.function.__doc__ else host.function.__doc__)
        body = body_of(node, inputs)
        if body is None:
            raise NeedsHostError(reason)
        try:
            return call_body(node, body, inputs, wrap(body))
        except NeedsHostError:
            raise NeedsRunError from None  # the body then runs as a graph of its own, node by node

    def _pad(self, made: list[Tensor], operands: list[Tensor], first_check: int) -> list[Tensor]:
        """Pad a node's results and its checks. One that counts among plain operands has no choice but its bound."""
        if any(sum(map(is_counted, x.shape)) > 1 for x in made):
            raise CountNeededError  # a plan could not end with such a result
        self.padding.pad(operands)
        padded = self.padding.pad(made, at_any_cost=not any(map(self.padding.involves_count, operands)))
        self._checks.asked[first_check:] = map(self.padding.check, self._checks.asked[first_check:])
        return padded

    def _draw(self, node: Node) -> tuple[Tensor, int]:
        if self.run_counters is None:
            raise UnsupportedError("it draws random numbers, but the model has no operator that is known to draw them")
        self._draws[node.label] += 1  # a loop that is put in line lowers its body many times
        return self.run_counters(), zlib.crc32(f"{node.label} {self._draws[node.label]}".encode(errors="replace"))

    def _admit(self, node: Node, outputs: list[Tensor]) -> None:
        fresh = label_new(outputs, (node.label,))
        for tensor in fresh:
            if tensor.depends == Depends.SIZES:
                if not self._refused_sizes.isdisjoint(tensor.source.operands) or self._refusal(tensor):
                    self._refused_sizes.add(tensor)
            elif tensor.depends == Depends.DATA and tensor.source.operands:
                self._fold_refused_sizes(tensor.source.operands)
                if reason := self._refusal(tensor):
                    raise RefusedError(reason)
        for tensor in [x for x in fresh if x.depends == Depends.NOTHING and self._refusal(x)]:
            tensor.source = fold(tensor)

    def finish(self, results: list[Any]) -> list[RangeCheck]:
        """End a plan with these results. Gives the checks that each of its runs must make."""
        self.padding.keep_roundings()
        self._fold_refused_sizes(self.padding.pad(tensors_in(results)) + [x.values for x in self._checks.asked])
        return self._checks.for_each_run()

    def _fold_refused_sizes(self, data: Sequence[Tensor]) -> None:
        """Fold the arithmetic on sizes that the device refuses, where it is data. As a shape it stays symbolic."""
        refused = self._refused_sizes
        for tensor in post_order(data, lambda x: x.source.operands if x in refused else ()) if refused else ():
            # The device may refuse a reader only now, for the values that its operand was folded to.
            if tensor in refused and self._refusal(tensor):
                tensor.become(constant(known_array(tensor)))
                tensor.depends = Depends.NOTHING
            refused.discard(tensor)

    def _refusal(self, tensor: Tensor) -> str | None:
        return None if isinstance(tensor.source, Constant) else self.device.refusal(tensor)

    def _can_fold(self, node: Node, operands: list[Tensor]) -> bool:
        is_random = any(x.random for x in self.registry.operators.get((node.domain, node.op_type), ()))
        return not (node.subgraphs or is_random or any(x.depends > self.foldable for x in operands))


def _check_sizes(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """Refuse an absurd tensor now, while it is only a formula."""
    for tensor in outputs:
        if tensor.ndim > MAX_RANK:
            raise ModelError(f"a tensor has {tensor.ndim} axes, and the limit is {MAX_RANK}")
        itemsize = tensor.dtype.itemsize
        if upper_bound(tensor.size) * itemsize <= _MAX_GENERATED_BYTES or isinstance(tensor.source, Constant):
            continue
        described = f"a tensor of shape {[current(n) for n in tensor.shape]} is too large"
        if tensor.size > _MAX_ELEMENTS:
            raise ModelError(f"{described}: the limit is {_MAX_ELEMENTS:,} elements")
        grown = current(tensor.size) > _MAX_GROWTH * sum(current(x.size) for x in inputs)
        if tensor.depends != Depends.DATA and grown and tensor.size * itemsize > _MAX_GENERATED_BYTES:
            raise ModelError(f"{described}: the limit for a generated constant is {_MAX_GENERATED_BYTES >> 30} GiB")


def _nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_nested(function, item) for item in value]
    return None if value is None else function(value)


def _typed(value: Any, dtype: dtypes.DType | None) -> Any:
    """A result under the type that the schema gives it, so that a lowering need not mind float16."""
    if not isinstance(value, Tensor | list | None):
        raise PluginError(f"its function gave {type(value).__name__}, not a tensor")
    if dtype is None or not isinstance(value, Tensor) or value.dtype == dtype:
        return value
    return map_(value.shape, lambda *index: value[index], dtype)
