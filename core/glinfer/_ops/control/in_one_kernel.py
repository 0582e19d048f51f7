"""Many steps of a recurrent cell as one `Recurrence`, for a device that has a kernel for that."""

from dataclasses import dataclass, field

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer._ops.control import cells
from glinfer.ir import Expr, Primitive, Tensor
from glinfer.ir.known import known_values


def advance(
    shares: Tensor,
    state: Tensor,
    lengths: Tensor | None,
    start: Tensor,
    r: cells.Weights,
    bias: Tensor | None,
    peepholes: Tensor | None,
    count: Tensor,
    *,
    cell: cells.Cell,
) -> list[Tensor]:
    """What `cells.advance` gives, for the number of steps in `count`."""
    steps, (parts, *shape) = known_values(count).item(), state.shape
    matrix, shape[-1] = T.stored(cells.matrix_of(r)), int(shape[-1])
    tracer = _Tracer(cell, shares, lengths, T.reshape(start, ()), matrix, False, bias, peepholes)
    d, b, j = unit = tuple(map(ir.variable, "dbj", shape))
    unknown = Tensor(state.shape, dtypes.FLOAT32, Primitive())
    update = tracer.update(unknown, ir.variable("step_number", steps))

    def in_scalars(body: Expr) -> Expr:
        def scalar(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
            if node.op == "load" and node.value is unknown:
                return ir.placeholder("c" if ir.fixed_value(index[0]) else "h", dtypes.FLOAT32)
            if node.op == "load" and node.value in tracer.first_gates:
                gate = tracer.first_gates[node.value] + (index[-1] - j).value[1] // shape[-1]
                return ir.placeholder(f"gate{gate}", dtypes.FLOAT32)
            source = node.value.source if node.op == "load" and node.value in tracer.own else None
            return in_scalars(ir.substitute(source.body, source.axes, index)) if isinstance(source, ir.Map) else None

        return ir.transform(body, scalar)

    _, *others = tracer.vectors
    first_gates = max(tracer.first_gates.values()) or int(matrix.shape[-1] // shape[-1])
    next_h, next_c = (in_scalars(update(ir.as_index(part), d, b, j)) for part in (0, parts - 1))
    recurrence = T.Recurrence(
        state, matrix, first_gates, in_scalars(others[0][unit]) if others else None, next_h, next_c
    )
    rows = T.stored(Tensor((steps + 1, *shape), dtypes.FLOAT32, recurrence))
    return [T.narrow(rows, 0, steps - 1, parts), T.narrow(rows, 0, 0, steps)]


@dataclass(frozen=True, eq=False)
class _Tracer(cells.Stepper):
    """Notes the products of one step, and gives tensors that only stand for them."""

    vectors: list[Tensor] = field(default_factory=list)
    first_gates: dict[Tensor, int] = field(default_factory=dict)

    @property
    def own(self) -> set[Tensor]:
        """The Maps of the state and the products, which exist only within the step."""
        return set(self.vectors)

    def product(self, h: Tensor, first_gate: int, gates: int) -> Tensor:
        self.vectors.append(h)
        result = Tensor((*h.shape[:-1], gates * h.shape[-1]), dtypes.FLOAT32, Primitive())
        self.first_gates[result] = first_gate
        return result
