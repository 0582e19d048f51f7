"""Gives every primitive a kernel: by folding it, by a kernel's rewrite, or by its plain expansion."""

import dataclasses
from collections.abc import Iterable, Sequence

from glinfer import ir
from glinfer._plan.folding import FoldingPolicy, fold
from glinfer._plan.steps import Written
from glinfer.backend import Device, Kernel
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant, Depends, Expr, Input, Map, Reduce, Tensor, post_order, transform, walk
from glinfer.ir.expr import substitute
from glinfer.tensor import map as map_
from glinfer.tensor import stored


def kernel_for(tensor: Tensor, kernels: Sequence[Kernel], device: Device) -> Kernel | None:
    return next((k for k in kernels if isinstance(tensor.source, k.primitive) and k.applies(tensor, device)), None)


def select_kernels(
    outputs: Sequence[Tensor], kernels: Sequence[Kernel], device: Device, *, folds: bool = True
) -> dict[Tensor, Kernel]:
    """Rewrite the graph until all of it can be built. The result lists tensors after their operands."""
    chosen: dict[Tensor, Kernel] = {}
    policy = FoldingPolicy()

    def settle(tensor: Tensor) -> Sequence[Tensor]:
        while not isinstance(tensor.source, Input | Constant | Written):
            if folds and tensor.depends == Depends.NOTHING and policy.wants(tensor):
                tensor.source = fold(tensor)
            elif (narrower := _with_fewer_inputs(tensor, device)) is not None:
                tensor.become(narrower)
            elif (kernel := kernel_for(tensor, kernels, device)) is None:
                tensor.become(tensor.source.expand())
            elif kernel.rewrite is not None:
                tensor.become(kernel.rewrite(tensor, device))
            else:
                chosen[tensor] = kernel
                break
        return tensor.source.operands

    return {tensor: chosen[tensor] for tensor in post_order(outputs, settle) if tensor in chosen}


def _with_fewer_inputs(tensor: Tensor, device: Device) -> Tensor | None:
    """The tensor with part of its body stored first, if it reads more tensors than a step can."""

    def fits(tensors: Iterable[Tensor]) -> bool:
        return sum(map(device.inputs_taken, tensors)) <= device.max_step_inputs

    source = tensor.source
    if not isinstance(source, Map | Reduce) or fits(source.operands):
        return None
    axes, shape = source.axes, tensor.shape
    if isinstance(source, Reduce):
        axes, shape = axes + source.inner, shape + source.extents

    def stored_first(part: Expr) -> Expr:
        element = stored(map_(shape, lambda *index: substitute(part, axes, index)))[axes]
        return ir.as_index(element) if part.op == "index" else element

    def replacing(old: Expr, new: Expr) -> Tensor:
        body = transform(source.body, lambda node, _: new if node is old else None)
        return Tensor(tensor.shape, tensor.dtype, dataclasses.replace(source, body=body))

    read: dict[Expr, frozenset[Tensor]] = {}
    for node in walk(source.body):
        read[node] = frozenset([node.value] if node.op == "load" else []).union(*(read[arg] for arg in node.args))
    if fitting := [node for node, tensors in read.items() if len(tensors) > 1 and fits(tensors)]:
        part = max(fitting, key=lambda node: len(read[node]))
        return replacing(part, stored_first(part))
    # A load whose coordinates come from several tensors has no such part, but two terms of its offset make one.
    for load in (node for node, tensors in read.items() if node.op == "load" and not fits(tensors)):
        offset = ir.flatten(load.args, load.value.shape)
        terms = [(term, factor) for term, factor in ir.terms_of(offset) if ir.loads(term)]
        part = ir.linear(terms[:2])
        if len(terms) > 1 and fits({inner.value for inner in ir.loads(part)}):
            offset = ir.linear([(offset, 1), (part, -1), (stored_first(part), 1)])
            return replacing(load, ir.load(load.value, ir.unflatten(offset, load.value.shape)))
    raise UnsupportedError(f"{', '.join(tensor.origin)} reads more memory than one step can bind on this device")
