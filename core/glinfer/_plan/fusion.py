"""Decides which tensors lie in memory. The rest are computed inside the step that reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from glinfer.backend import Append, Device
from glinfer.ir import (
    Depends,
    Expr,
    Input,
    Map,
    Reduce,
    Tensor,
    hint,
    loads,
    post_order,
    product,
    same_size,
    substitute,
    variables,
)

#: The most expression nodes in one step, which bounds a shader's size and the time to plan it.
_MAX_NODES = 400
#: How deep an index may grow through views before one of them is stored.
_MAX_INDEX_DEPTH = 40
_MAX_INDEX_DIVISIONS = 64
#: Arithmetic on sizes and constants up to this cost is repeated in each reader, not stored.
_CHEAP = 16
_MAX_REPEATS = 64
#: How many maps back to look for the kernel that a tensor follows.
_MAX_CHAIN = 16


@dataclass(eq=False)
class _Group:
    """The tensors that become one step."""

    root: Tensor
    frontier: set[Tensor]  # what it reads, so far
    nodes: int = 0
    anchor: Tensor | None = None  # the primitive whose epilogue it is

    @property
    def appends(self) -> bool:
        return isinstance((self.root if self.anchor is None else self.anchor).source, Append)


@dataclass(frozen=True)
class _Access:
    """A place where a group reads a tensor."""

    group: _Group
    index: tuple[Expr, ...]
    count: int  # how many times, or 0 where a kernel reads each element again and again
    in_epilogue: bool


@dataclass
class Fusion:
    inlined: set[Tensor] = field(default_factory=set)
    #: For a stored Map, the primitive whose epilogue it can be.
    anchors: dict[Tensor, Tensor] = field(default_factory=dict)


def fuse(computed: Sequence[Tensor], outputs: Iterable[Tensor], device: Device) -> Fusion:
    """Go from the outputs back, so that all of a tensor's readers are placed before it is."""
    fusion, kept = Fusion(), set(outputs)
    accesses: dict[Tensor, dict[_Access, None]] = {}
    uses = Counter([*kept, *(x for tensor in computed for x in tensor.source.operands)])

    def record(tensor: Tensor, access: _Access) -> None:
        accesses.setdefault(tensor, {})[access] = None

    def fits(tensor: Tensor, group: _Group, nodes: int) -> bool:
        frontier = group.frontier - {tensor} | set(tensor.source.operands)
        return can_bind(frontier, group.root, device) and group.nodes + nodes <= _MAX_NODES

    def absorb(tensor: Tensor, group: _Group, nodes: int) -> None:
        group.frontier = group.frontier - {tensor} | set(tensor.source.operands)
        group.nodes += nodes

    for tensor in reversed(computed):
        source, readers = tensor.source, list(accesses.pop(tensor, ()))
        free = tensor not in kept and not tensor.pinned
        cost = _cost(source.body) if isinstance(source, Map | Reduce) else 0
        if isinstance(source, Map) and free and _is_worth_inlining(tensor, cost, readers, uses):
            groups = {access.group: cost * len(readers) for access in readers}
            if all(fits(tensor, group, nodes) for group, nodes in groups.items()):
                fusion.inlined.add(tensor)
                for group, nodes in groups.items():
                    absorb(tensor, group, nodes)
                for load in loads(source.body):
                    for at in readers:
                        index = tuple(substitute(i, source.axes, at.index) for i in load.args)
                        record(load.value, _Access(at.group, index, at.count, at.in_epilogue))
                continue
        group = _Group(tensor, {tensor})
        if not isinstance(source, Map) and free and len(readers) == 1 and readers[0].in_epilogue:
            host = readers[0].group
            if host.anchor is None and readers[0].count == hint(tensor.size) and fits(tensor, host, cost):
                group, host.anchor, fusion.anchors[host.root] = host, tensor, tensor
        absorb(tensor, group, cost)
        if isinstance(source, Map | Reduce):
            count = hint(tensor.size) * (hint(product(source.extents)) if isinstance(source, Reduce) else 1)
            for load in loads(source.body):
                record(load.value, _Access(group, load.args, count, isinstance(source, Map)))
        else:
            for operand in source.operands:
                count = hint(operand.size) if source.reads_once else 0
                record(operand, _Access(group, variables(operand.shape), count, False))
    return fusion


def can_bind(inputs: Iterable[Tensor], output: Tensor, device: Device) -> bool:
    """Whether one step can have all these. An output that is split takes the place of some inputs."""
    return sum(map(device.inputs_taken, inputs)) + device.inputs_taken(output) - 1 <= device.max_step_inputs


def _cost(body: Expr) -> int:
    """The operations in a body, other than one load, its index, and padding around it."""

    def operands(node: Expr) -> Sequence[Expr]:
        if node.op == "index":
            return node.args if node.depth >= 8 else ()
        return node.args[1:] if _is_padding(node) else node.args

    nodes = post_order([body], operands)
    return max(sum(node.op not in ("const", "index") and not _is_padding(node) for node in nodes) - 1, 0)


def _is_padding(node: Expr) -> bool:
    return node.op == "where" and node.args[2].op == "const" and node.args[1].op == "load" and not loads(node.args[0])


def _is_worth_inlining(tensor: Tensor, cost: int, readers: list[_Access], uses: Counter[Tensor]) -> bool:
    if len(readers) > _MAX_REPEATS and tensor.source.operands:
        return False
    if any(
        i.depth > _MAX_INDEX_DEPTH or i.divisions > _MAX_INDEX_DIVISIONS for access in readers for i in access.index
    ):
        return False
    if cost == 0:
        return True
    if tensor.depends != Depends.DATA and (cost <= _CHEAP or tensor.depends == Depends.NOTHING):
        return True
    if cost <= _CHEAP and _is_a_generated_mask(tensor):
        return True
    # A cache's old positions are seldom copied, so the new ones are in effect read once.
    if len({access.group for access in readers}) == 1 and readers[0].group.appends:
        return True
    if len(readers) != 1 or not readers[0].count:
        return False
    if readers[0].count <= hint(tensor.size):
        return True
    # Repeating a little arithmetic under a broadcast is cheaper than another launch, but an epilogue needs none.
    return cost <= 2 and len(tensor.source.operands) == 1 and _is_small(tensor) and not _follows_a_kernel(tensor, uses)


def _is_a_generated_mask(tensor: Tensor) -> bool:
    """Whether it compares positions with a few numbers, as a causal mask does. A kernel can then skip what it hides."""
    return tensor.dtype.kind == "b" and all(64 * hint(x.size) <= hint(tensor.size) for x in tensor.source.operands)


def _follows_a_kernel(tensor: Tensor, uses: Counter[Tensor]) -> bool:
    """Whether a few maps lead from a kernel's result to this tensor, and to nothing else."""
    for _ in range(_MAX_CHAIN):
        data = [x for x in tensor.source.operands if x.depends == Depends.DATA]
        if len(data) != 1 or uses[data[0]] > 1 or data[0].pinned or not same_size(data[0].size, tensor.size):
            return False
        (tensor,) = data
        if not isinstance(tensor.source, Map):
            return not isinstance(tensor.source, Input)
    return False


def _is_small(tensor: Tensor) -> bool:
    return hint(tensor.size) <= 4096
