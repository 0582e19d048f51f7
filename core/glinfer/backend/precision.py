"""Finds the tensors that `precision="float16"` may store as halves.

A half has 11 bits. That is enough for a network's weights and activations, whose errors average out in long sums, but
not for a position, a coordinate or an angle. The two are told apart by where their values come from and go to.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from glinfer import dtypes, ir
from glinfer.backend.schedule import Schedule, Step
from glinfer.ir import Constant, Expr, Map, Reduce, Tensor
from glinfer.tensor import Attention, Conv, MatMul

#: A sum of fewer products transforms coordinates, or makes an outer product. A longer one is a layer.
_LAYER_TERMS = 8
#: Smaller constants are biases and scales, whose precision is worth more than their bytes.
_HALVED_ELEMENTS = 4096
#: Periodic and stepwise functions, which turn a small relative error of their operand into a large one.
_SENSITIVE = frozenset({"sin", "cos", "tan", "floor", "ceil", "trunc", "round", "rem", "mod", "bitcast"})


def half_precision_tensors(schedule: Schedule, *, declared_only: bool = False) -> set[Tensor]:
    """The constants and step outputs of a schedule that may lose precision. All others must be stored wide.

    They are the activations, which lie between two layers (long sums of products), and the weights and lookup tables
    that feed a layer. Left out is whatever reaches a periodic or stepwise function, an index or another integer
    without passing through a layer. With `declared_only`, they are only those that the model says are float16.
    """
    halves, _ = _analyse(schedule)
    return {x for x in halves if not declared_only or getattr(x.source, "is_float16", False)}


def full_precision_layers(schedule: Schedule) -> set[Step]:
    """The steps whose operands may be coordinates, and so must not be narrowed to halves."""
    return _analyse(schedule)[1]


def _analyse(schedule: Schedule) -> tuple[set[Tensor], set[Step]]:
    home = schedule.home_of
    layers = set(filter(_is_layer, schedule.steps))
    activations: set[Tensor] = set()
    weights: set[Tensor] = set()
    for step in schedule.steps:
        if step in layers or not activations.isdisjoint(map(home, step.inputs)):
            activations.add(home(step.output))
        weights.update(_read_by(_factors(step) if step in layers else filter(_is_lookup, ir.walk(*_bodies(step)))))
    feeding: set[Tensor] = set()
    sensitive: set[Tensor] = set()
    exact = set(schedule.steps) - layers
    for step in reversed(schedule.steps):
        if home(step.output) in feeding:
            feeding.update(map(home, step.inputs))
        elif step in layers:
            feeding.update(map(home, _read_by(_factors(step))))
        is_sensitive = home(step.output) in sensitive or not dtypes.is_float(step.output.dtype)
        # What a first layer reads may be coordinates, as in Fourier features.
        averages = step in layers and not activations.isdisjoint(map(home, _read_by(_factors(step))))
        needed = set(_sensitive_inputs(step, is_sensitive, averages))
        sensitive.update(map(home, needed))
        if step in layers and needed.issuperset(_read_by(_factors(step))):
            exact.add(step)
    outputs = {output.tensor for output in schedule.outputs}
    halves = ((activations | weights.intersection(schedule.constants)) & feeding) - sensitive - outputs
    stored = [*schedule.constants, *(x for step in schedule.steps for x in (step.output, home(step.output)))]
    return {x for x in stored if home(x) in halves and dtypes.is_float(x.dtype)}, exact


def fits_in_halves(constant: Constant) -> bool:
    """Whether a constant among the `half_precision_tensors` is large enough to halve, and within a half's range."""
    return math.prod(constant.shape) >= _HALVED_ELEMENTS and bool(np.abs(constant.read()).max() < 65504)


def _is_layer(step: Step) -> bool:
    match step.primitive:
        case Attention():
            return True
        case MatMul(a=a):
            terms = a.shape[-1]
        case Conv(weights=weights):
            terms = ir.product(weights.shape[1:])
        case Reduce(op="add", extents=extents, body=body) if any(map(_multiplies_two_tensors, ir.walk(body))):
            terms = ir.product(extents)
        case other:
            terms = ir.hint(other.flops_each()) // 2
    return ir.hint(terms) >= _LAYER_TERMS


def _multiplies_two_tensors(node: Expr) -> bool:
    if node.op != "mul" or node.dtype.kind != "f":
        return False
    left, right = (set(_read_by([arg])) for arg in node.args)
    return bool(left - right and right - left)


def _is_lookup(node: Expr) -> bool:
    return node.op == "load" and any(map(ir.loads, node.args))


def _read_by(bodies: Iterable[Expr]) -> Iterator[Tensor]:
    return (node.value for node in ir.walk(*bodies) if node.op == "load")


def _factors(step: Step) -> list[Expr]:
    """What a step's primitive reads, other than the masks of an attention."""
    source = step.primitive
    if isinstance(source, Map | Reduce):
        return [source.body]
    operands = (source.q, source.k, source.v) if isinstance(source, Attention) else step.operands
    return [step.operands[x].body for x in operands]


def _bodies(step: Step) -> list[Expr]:
    parts = [step.primitive, *step.operands.values(), step.epilogue]
    return [part.body for part in parts if isinstance(part, Map | Reduce)]


def _sensitive_inputs(step: Step, is_sensitive: bool, averages: bool) -> Iterator[Tensor]:
    """The inputs that need all of their bits, given whether the output does, and whether the primitive averages."""
    needed = [node for node in ir.walk(*_bodies(step)) if _amplifies_errors(node)]
    if is_sensitive and step.epilogue is not None:
        needed.append(step.epilogue.body)
    if not averages and (is_sensitive or any(node is step.value for node in ir.walk(*needed))):
        needed += _factors(step)
    return _read_by(needed)


def _amplifies_errors(node: Expr) -> bool:
    if node.op == "eq":
        return all(arg.op != "const" for arg in node.args)
    return node.op in _SENSITIVE or node.dtype.kind in "iu"
