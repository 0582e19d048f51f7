"""The arithmetic of RNN, GRU and LSTM. Both directions advance together, in one product and one map for each step.

Axes: t is time, d the direction, b the member of the batch, and j the hidden unit. The state is [parts, d, b, j],
where the parts are h and, in an LSTM, c.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from glinfer import dtypes
from glinfer import tensor as T
from glinfer.errors import ModelError
from glinfer.ir import as_index
from glinfer.tensor import Expr, Tensor

#: Each function, with the defaults of the alpha and the beta that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: T.maximum(x, 0.0), ()),
    "tanh": (T.tanh, ()),
    "sigmoid": (T.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: T.where(x < 0.0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: T.where(x < alpha, 0.0, x), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * T.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: T.clip(alpha * x + beta, 0.0, 1.0), (0.2, 0.5)),
    "elu": (lambda x, alpha: T.where(x < 0.0, alpha * T.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1.0 + abs(x)), ()),
    "softplus": (lambda x: T.maximum(x, 0.0) + T.log1p(T.exp(-abs(x))), ()),
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

#: A matrix [d, gates * j, inputs], or a quantized one [d, inputs, gates * j] with its scale and its zero point.
Weights = Sequence[Tensor]


@dataclass(frozen=True)
class Cell:
    """What a recurrent node's attributes say."""

    kind: Literal["RNN", "GRU", "LSTM"]
    backwards: tuple[bool, ...]  # for each direction
    activations: tuple[tuple[str, tuple[float, ...]], ...]  # one direction's, then the other's
    hidden_size: int | None
    batch_first: bool
    clip: float | None
    input_forget: bool = False
    linear_before_reset: bool = False

    def activate(self, which: int, d: Expr, x: Expr, *, clipped: bool = True) -> Expr:
        if clipped and self.clip is not None:
            x = T.clip(x, -self.clip, self.clip)
        each = self.activations[which :: len(self.activations) // len(self.backwards)]
        values = [ACTIVATIONS[name][0](x, *parameters) for name, parameters in each]
        result: Expr = T.where(d == 0, values[0], values[-1])
        return result

    def time(self, step: Expr, d: Expr, length: Any) -> Expr:
        """The time that a direction reads at a step, and also the step at which it reads a time."""
        times = [length - 1 - step if backwards else step for backwards in self.backwards]
        result: Expr = T.where(d == 0, times[0], times[-1])
        return result


def begin(
    x: Tensor,
    w: Weights,
    r: Weights,
    bias: Tensor | None,
    peepholes: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    cell: Cell,
) -> list[Tensor | None]:
    """The inputs' share of every step's gates [t, b, d, gates * j], the first state, and the checked lengths."""
    if x.ndim != 3 or w[0].ndim != 3 or r[0].ndim != 3:
        raise ModelError("X, W and R must have three axes")
    if cell.batch_first:
        x, initial = T.move_axis(x, 0, 1), [None if part is None else T.move_axis(part, 0, 1) for part in initial]
    matrix, recurrent = matrix_of(w), matrix_of(r)
    (steps, batch, inputs), directions = x.shape, len(cell.backwards)
    hidden = cell.hidden_size or recurrent.shape[1]
    width = _GATES[cell.kind] * hidden
    _expect("W", matrix, directions, inputs, width)
    _expect("R", recurrent, directions, hidden, width)
    _expect("B", bias, directions, 2 * width)
    _expect("P", peepholes, directions, 3 * hidden)
    _expect("sequence_lens", lengths, batch)
    for part in initial:
        _expect("the initial state", part, directions, batch, hidden)
    real = dtypes.compute_type(x.dtype)
    if len(w) > 1:
        x = T.reshape(_quantized(T.reshape(x, (1, steps * batch, inputs))), x.shape)
    product = T.matmul(x, T.reshape(T.move_axis(matrix, 1, 0), (inputs, directions * width)))

    def share(t: Expr, b: Expr, d: Expr, g: Expr) -> Any:
        value = product[t, b, d * width + g]
        if bias is None:
            return value
        # This GRU adds its last recurrent bias under the reset gate.
        later = cell.linear_before_reset and g >= 2 * hidden
        return value + bias[d, g] + T.where(later, 0.0, bias[d, width + g])

    def first(part: Expr, *i: Expr) -> Any:
        values = [0.0 if given is None else given[i] for given in initial]
        return T.where(part == 0, values[0], values[-1])

    return [
        T.stored(T.map((steps, batch, directions, width), share, real)),
        T.stored(T.map((len(initial), directions, batch, hidden), first, real)),
        None if lengths is None else T.positions(lengths, steps + 1, from_end=False),
    ]


def advance(
    shares: Tensor,
    state: Tensor,
    lengths: Tensor | None,
    start: Tensor,
    r: Weights,
    bias: Tensor | None,
    peepholes: Tensor | None,
    *,
    cell: Cell,
    steps: int,
) -> list[Tensor]:
    """The state after some steps from `start`, and h after each of them. A step past the end changes nothing."""
    stepper = Stepper(cell, shares, lengths, T.reshape(start, ()), matrix_of(r), len(r) > 1, bias, peepholes)
    history = []
    for step in range(steps):
        state = stepper.next_state(state, step)
        history.append(T.narrow(state, 0, 0, 1))
    return [state, T.concat(history, 0)]


def finish(
    shares: Tensor, state: Tensor, lengths: Tensor | None, history: Tensor | None, *, cell: Cell, dtype: dtypes.DType
) -> list[Tensor | None]:
    """Y, Y_h and Y_c. What lies past the end of a sequence is zero, as is the last state of an empty one."""
    steps = shares.shape[0]

    def length(b: Expr) -> Any:
        return steps if lengths is None else as_index(lengths[b])

    def every(t: Expr, d: Expr, b: Expr, j: Expr) -> Any:
        assert history is not None
        return T.where(t < length(b), history[cell.time(t, d, length(b)), d, b, j], 0.0)

    def last(part: int) -> Tensor:
        result = T.map(state.shape[1:], lambda d, b, j: T.where(length(b) > 0, state[part, d, b, j], 0.0), dtype)
        return T.move_axis(result, 1, 0) if cell.batch_first else result

    y = None if history is None else T.map((steps, *state.shape[1:]), every, dtype)
    return [T.move_axis(y, 2, 0) if y is not None and cell.batch_first else y, *map(last, range(state.shape[0]))]


@dataclass(frozen=True, eq=False)
class Stepper:
    cell: Cell
    shares: Tensor
    lengths: Tensor | None
    start: Tensor
    recurrent: Tensor
    quantized: bool
    bias: Tensor | None
    peepholes: Tensor | None

    def next_state(self, state: Tensor, step: int) -> Tensor:
        return T.stored(T.map(state.shape, self.update(state, step)))

    def update(self, state: Tensor, step: Expr | int) -> Callable[..., Any]:
        """The function from an index to the state's element there after a step."""
        h = T.map(state.shape[1:], lambda *i: state[(0, *i)])
        now = as_index(self.start[()]) + step
        update = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self.cell.kind](state, h, now)
        return lambda *i: T.where(now < self._length(i[2]), update(*i), state[i])

    def _length(self, b: Expr) -> Any:
        return self.shares.shape[0] if self.lengths is None else as_index(self.lengths[b])

    def product(self, h: Tensor, first_gate: int, gates: int) -> Tensor:
        hidden = h.shape[-1]
        matrix = T.narrow(self.recurrent, 2, first_gate * hidden, gates * hidden)
        # Stored, it takes no epilogue that names the step, and so one shader serves all steps.
        return T.stored(T.matmul(_quantized(h) if self.quantized else h, matrix))

    def _share(self, now: Expr, d: Expr, b: Expr, column: Expr) -> Expr:
        return self.shares[self.cell.time(now, d, self._length(b)), b, d, column]

    def _rnn(self, state: Tensor, h: Tensor, now: Expr) -> Callable[..., Any]:
        product = self.product(h, 0, 1)
        return lambda _, d, b, j: self.cell.activate(0, d, self._share(now, d, b, j) + product[d, b, j])

    def _gru(self, state: Tensor, h: Tensor, now: Expr) -> Callable[..., Any]:
        cell, hidden = self.cell, h.shape[-1]
        product = self.product(h, 0, 3 if cell.linear_before_reset else 2)

        def gate(d: Expr, b: Expr, column: Expr) -> Expr:
            return cell.activate(0, d, self._share(now, d, b, column) + product[d, b, column])

        if not cell.linear_before_reset:
            after_reset = self.product(T.map(h.shape, lambda d, b, j: gate(d, b, hidden + j) * h[d, b, j]), 2, 1)

        def update(_: Expr, d: Expr, b: Expr, j: Expr) -> Expr:
            if cell.linear_before_reset:
                bias = 0.0 if self.bias is None else self.bias[d, 5 * hidden + j]
                carried = gate(d, b, hidden + j) * (product[d, b, 2 * hidden + j] + bias)
            else:
                carried = after_reset[d, b, j]
            candidate = cell.activate(1, d, self._share(now, d, b, 2 * hidden + j) + carried)
            return (1.0 - gate(d, b, j)) * candidate + gate(d, b, j) * h[d, b, j]

        return update

    def _lstm(self, state: Tensor, h: Tensor, now: Expr) -> Callable[..., Any]:
        cell, hidden = self.cell, h.shape[-1]
        product = self.product(h, 0, 4)

        def update(part: Expr, d: Expr, b: Expr, j: Expr) -> Any:
            def gate(number: int, seen: Expr | None) -> Expr:
                total = self._share(now, d, b, number * hidden + j) + product[d, b, number * hidden + j]
                if seen is not None and self.peepholes is not None:
                    total = total + self.peepholes[d, number * hidden + j] * seen
                return cell.activate(1 if seen is None else 0, d, total)

            old = state[1, d, b, j]
            admit = gate(0, old)
            forget = 1.0 - admit if cell.input_forget else gate(2, old)
            new = forget * old + admit * gate(3, None)
            return T.where(part == 0, gate(1, new) * cell.activate(2, d, new, clipped=False), new)

        return update


def _expect(name: str, x: Tensor | None, *shape: T.Size) -> None:
    if x is not None and x.shape != shape:
        raise ModelError(f"{name} does not fit the other inputs: it has {list(x.shape)} where {list(shape)} is needed")


def matrix_of(weights: Weights) -> Tensor:
    """[d, inputs, gates * j]. A quantized matrix stays so in memory, and is widened as it is read."""
    if len(weights) == 1:
        return T.move_axis(weights[0], 1, 2)
    matrix, scale, zero = weights
    scale, zero = (T.reshape(x, (matrix.shape[0], 1, -1)) for x in (scale, zero))
    widened: Tensor = (T.cast(matrix, dtypes.FLOAT32) - T.cast(zero, dtypes.FLOAT32)) * scale
    return widened


def _quantized(x: Tensor) -> Tensor:
    """Each matrix of x, rounded to 256 levels between its extremes, as DynamicQuantizeLinear rounds it."""
    reach = T.reduce("max", (x.shape[0], 2), x.shape[1:], lambda i, k: T.where(i[1] == 0, -1.0, 1.0) * x[(i[0], *k)])

    def element(d: Expr, *i: Expr) -> Any:
        below, above = (T.maximum(reach[d, side], 0.0) for side in (0, 1))
        scale = T.where(below + above > 0.0, (below + above) / 255.0, 1.0)
        zero = T.round_even(below / scale)
        return (T.clip(T.round_even(x[(d, *i)] / scale) + zero, 0.0, 255.0) - zero) * scale

    return T.map(x.shape, element)
