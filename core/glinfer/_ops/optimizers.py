"""The training optimizers. Their inputs are all the tensors, then all the gradients, then each kind of state."""

from collections.abc import Callable, Sequence

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Tensor

OPERATORS = Table("ai.onnx.preview.training")


@OPERATORS.op("Adagrad")
def adagrad(
    rate: Tensor,
    count: Tensor,
    *inputs: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    def update(rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - rate / (1.0 + count * decay_factor) * gradient / (T.sqrt(squares) + epsilon), squares

    return _each(update, rate, count, inputs, 3)


@OPERATORS.op("Momentum")
def momentum(
    rate: Tensor, count: Tensor, *inputs: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Tensor, ...]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f"there is no mode {mode!r}")

    def update(rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, velocity: Tensor) -> Sequence[Tensor]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + T.where(count > 0.0, beta * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity

    return _each(update, rate, count, inputs, 3)


@OPERATORS.op("Adam")
def adam(
    rate: Tensor,
    count: Tensor,
    *inputs: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    def update(
        rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor
    ) -> Sequence[Tensor]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1.0 - alpha) * gradient
        squares = beta * squares + (1.0 - beta) * gradient * gradient
        rate = T.where(count > 0.0, rate * T.sqrt(1.0 - beta**count) / (1.0 - alpha**count), rate)
        return (1.0 - norm_coefficient_post) * (x - rate * mean / (T.sqrt(squares) + epsilon)), mean, squares

    return _each(update, rate, count, inputs, 4)


def _each(
    update: Callable[..., Sequence[Tensor]], rate: Tensor, count: Tensor, inputs: Sequence[Tensor], kinds: int
) -> tuple[Tensor, ...]:
    if not inputs or len(inputs) % kinds:
        raise ModelError(f"it takes {kinds} inputs for each tensor, and {len(inputs)} is not a multiple of that")
    tensors = len(inputs) // kinds
    results = []
    for n in range(tensors):
        scalars = [T.cast(T.reshape(x, ()), dtypes.compute_type(inputs[n].dtype)) for x in (rate, count)]
        results.append(update(*scalars, *inputs[n::tensors]))
    return tuple(result for kind in zip(*results, strict=True) for result in kind)
