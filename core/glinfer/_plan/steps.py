"""Builds the steps, and chooses layouts: a step writes row-major, and its tensor is a view of what it wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from glinfer import dtypes, ir
from glinfer._plan.fusion import Fusion
from glinfer.backend import Kernel, Output, Schedule, Step
from glinfer.ir import Expr, Guards, Input, Map, Primitive, Reduce, Tensor


@dataclass(frozen=True, eq=False)
class Written(Primitive):
    """The source of a tensor that a step leaves in memory."""

    #: Whether its elements are those of a float16 tensor of the model, and not a part of some node's arithmetic.
    is_float16: bool = False


def build_schedule(
    kernels: Mapping[Tensor, Kernel], fusion: Fusion, outputs: Sequence[Tensor], guards: Guards
) -> Schedule:
    builder = _Builder(fusion, set(outputs))
    _spread_declared(list(kernels))
    for tensor, kernel in kernels.items():
        builder.add(tensor, kernel)
    results = tuple(Output(builder.memory_of(x), x.shape, x.dtype) for x in outputs)
    writers = {step.output: step for step in builder.steps}
    # Simplifying may have removed the only load of a tensor, and with it the need for its step.
    needed = set(ir.post_order([o.tensor for o in results], lambda x: writers[x].inputs if x in writers else ()))
    steps = tuple(step for step in builder.steps if step.output in needed)
    read = [*(x for step in steps for x in step.inputs), *(output.tensor for output in results)]
    return Schedule(tuple({x: None for x in read if isinstance(x.source, Input)}), steps, results, guards)


class _Builder:
    def __init__(self, fusion: Fusion, outputs: set[Tensor]) -> None:
        self.steps: list[Step] = []
        self._fusion, self._outputs = fusion, outputs
        self._anchored = set(fusion.anchors.values())
        self._waiting: dict[Tensor, Step] = {}
        self._fused: dict[Tensor, Map] = {}  # each tensor in terms of loads from memory
        self._origins: dict[Tensor, tuple[str, ...]] = {}

    def memory_of(self, tensor: Tensor) -> Tensor:
        memory: Tensor = self._fused[tensor].body.value if tensor in self._fused else tensor
        return memory

    def add(self, tensor: Tensor, kernel: Kernel) -> None:
        source = tensor.source
        inherited = [label for x in source.operands for label in self._origins.get(x, ())]
        origin = tuple(dict.fromkeys([*inherited[-_MAX_LABELS:], *tensor.origin]))
        if isinstance(source, Map):
            fused = Map(source.axes, self._fuse(source.body))
            if tensor in self._fusion.inlined:
                self._fused[tensor], self._origins[tensor] = fused, origin
            else:
                self._store_map(tensor, fused, kernel, origin)
            return
        if isinstance(source, Reduce):
            step = self._laid_out(tensor, replace(source, body=self._fuse(source.body)), kernel, origin)
        else:
            operands = {x: self._definition(x) for x in source.operands}
            step = Step(source, kernel, _memory(tensor.shape, tensor), origin, operands)
            self._view(tensor, step.output, ir.variables(tensor.shape))
        if tensor in self._anchored:
            self._waiting[tensor] = step
        else:
            self.steps.append(step)

    def _definition(self, tensor: Tensor) -> Map:
        axes = ir.variables(tensor.shape)
        return self._fused.get(tensor) or Map(axes, tensor[axes])

    def _fuse(self, body: Expr) -> Expr:
        def inline(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
            fused = self._fused.get(node.value) if node.op == "load" else None
            return None if fused is None else ir.substitute(fused.body, fused.axes, index)

        return ir.transform(body, inline)

    def _view(self, tensor: Tensor, memory: Tensor, index: Sequence[Expr]) -> None:
        self._fused[tensor] = Map(ir.variables(tensor.shape), ir.load(memory, index))

    def _is_row_major(self, tensor: Tensor) -> bool:
        return tensor.pinned or tensor in self._outputs

    def _store_map(self, tensor: Tensor, fused: Map, kernel: Kernel, origin: tuple[str, ...]) -> None:
        anchor = self._fusion.anchors.get(tensor)
        if anchor is not None:
            step = self._waiting.pop(anchor)
            merged = self._as_epilogue(tensor, fused, step)
            self.steps.append(
                step if merged is None else replace(merged, origin=tuple(dict.fromkeys(step.origin + origin)))
            )
            if merged is not None:
                return
        body = fused.body
        is_copy = body.op == "load" and ir.same_size(body.value.size, tensor.size)
        if is_copy and ir.flatten(body.args, body.value.shape) is ir.flatten(fused.axes, tensor.shape):
            self._fused[tensor] = fused
        else:
            self.steps.append(self._laid_out(tensor, fused, kernel, origin))

    def _as_epilogue(self, tensor: Tensor, fused: Map, step: Step) -> Step | None:
        """The step with the Map applied to its results, if the Map reads each of them exactly once."""
        reads = [load for load in ir.loads(fused.body) if load.value is step.output]
        if len(reads) != 1 or not ir.same_size(step.output.size, tensor.size):
            return None
        offset = ir.flatten(reads[0].args, step.output.shape)
        order = _dense_order(offset, fused.axes, tensor.shape)
        if order is None or (self._is_row_major(tensor) and offset is not ir.flatten(fused.axes, tensor.shape)):
            return None
        axes = ir.variables(step.output.shape)
        permuted = ir.unflatten(ir.flatten(axes, step.output.shape), [tensor.shape[axis] for axis in order])
        value = ir.placeholder("value", reads[0].dtype)
        body = ir.transform(fused.body, lambda node, _: value if node is reads[0] else None)
        body = ir.substitute(body, [fused.axes[axis] for axis in order], permuted)
        memory = _memory(step.output.shape, tensor)
        self._view(tensor, memory, reads[0].args)
        return replace(step, output=memory, epilogue=Map(axes, body), value=value)

    def _laid_out(self, tensor: Tensor, source: Map | Reduce, kernel: Kernel, origin: tuple[str, ...]) -> Step:
        order = list(range(tensor.ndim)) if self._is_row_major(tensor) else _order_of_reads(source)
        if isinstance(source, Map) and not self._is_row_major(tensor):  # a broadcast is stored without its repeats
            used = set(ir.walk(source.body))
            order = [n for n in order if not source.axes[n].args or source.axes[n].args[0] in used]
        memory = _memory([tensor.shape[axis] for axis in order], tensor)
        logical, axes = [source.axes[axis] for axis in order], ir.variables(memory.shape)
        self._view(tensor, memory, logical)
        return Step(replace(source, axes=axes, body=ir.substitute(source.body, logical, axes)), kernel, memory, origin)


_MAX_LABELS = 64


def _memory(shape: Sequence[ir.Size], like: Tensor) -> Tensor:
    memory = Tensor(shape, dtypes.compute_type(like.dtype), Written(like.dtype == dtypes.FLOAT16 and like._is_declared))
    memory.depends, memory.bounds, memory.origin = ir.Depends.DATA, like.bounds, like.origin
    return memory


def _spread_declared(tensors: Sequence[Tensor]) -> None:
    """A view of a node's result holds that result's values, and so does a tensor of which a result is a whole view."""
    views = [(x, x.source.body.value) for x in tensors if isinstance(x.source, Map) and x.source.body.op == "load"]
    for view, original in reversed(views):
        original._is_declared |= (
            view._is_declared and view.dtype == original.dtype and ir.same_size(view.size, original.size)
        )
    for view, original in views:
        view._is_declared |= original._is_declared and view.dtype == original.dtype


def _dense_order(offset: Expr, axes: Sequence[Expr], shape: ir.Shape) -> list[int] | None:
    """The order of the axes in which `offset` is the row-major offset, if there is one."""
    strides = dict(ir.terms_of(offset))
    order = sorted(range(len(axes)), key=lambda n: -ir.hint(strides.get(axes[n].args[0], 0)) if axes[n].args else 0)
    return order if ir.flatten([axes[n] for n in order], [shape[n] for n in order]) is offset else None


def _order_of_reads(source: Map | Reduce) -> list[int]:
    """The order of the axes that follows the memory of the largest tensor read."""
    order = list(range(len(source.axes)))
    reads = [load for load in ir.loads(source.body) if load.value.depends == ir.Depends.DATA]
    if not reads:
        return order
    largest = max(reads, key=lambda load: ir.hint(load.value.size))
    # An axis that is split, as features are into heads, mostly moves by its remainder's stride.
    direct: dict[Expr, float] = {}
    divided: dict[Expr, float] = {}
    pending = [(ir.flatten(largest.args, largest.value.shape), 1.0, direct)]
    while pending:
        node, stride, found = pending.pop()
        if node.op == "variable":
            found[node] = max(stride, found.get(node, 0))
        elif node.op == "index":
            pending += [(term, stride * abs(ir.hint(factor)), found) for term, factor in ir.terms_of(node)]
        elif node.op in ("index_div", "index_mod", "min", "max") and len(pending) < 64:
            # A quotient moves by less than its stride, but each move is a whole stride.
            pending += [(arg, stride, divided if node.op == "index_div" else found) for arg in node.args]
    strides = divided | direct
    placed = [n for n in order if source.axes[n].args and source.axes[n].args[0] in strides]
    for slot, axis in zip(placed, sorted(placed, key=lambda n: -strides[source.axes[n].args[0]]), strict=True):
        order[slot] = axis
    return order
