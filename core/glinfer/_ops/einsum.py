"""Einsum, as a series of matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
#: A letter, or an axis under the ellipsis, counted from its end: -1, -2...
_Label = str | int


class _Factor(NamedTuple):
    """A tensor with a distinct label for each axis."""

    tensor: Tensor
    labels: list[_Label]


@OPERATORS.op("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    terms, wanted = _parse(equation, [x.ndim for x in operands])
    sizes: dict[_Label, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, n in zip(term, x.shape, strict=True):
            (sizes[label],) = T.broadcast_shape([sizes.get(label, 1)], [n])
    factors = [_diagonal(x, term, sizes) for term, x in zip(terms, operands, strict=True)]
    result = factors.pop(0)
    while factors:
        # A factor that shares labels goes first, so that no outer product is spelled out needlessly.
        shared = [len(set(result.labels) & set(factor.labels)) for factor in factors]
        other = factors.pop(shared.index(max(shared)))
        needed = {*wanted, *(label for factor in factors for label in factor.labels)}
        left, right = _summed(result, {*needed, *other.labels}), _summed(other, {*needed, *result.labels})
        result = _contracted(left, right, needed, sizes)
    return _ordered(_summed(result, wanted), wanted)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each operand, and of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")

    def labels(text: str, rank: int | None, hidden: int = 0) -> list[_Label]:
        parts = _TERM.fullmatch(text)
        if parts is None:
            raise ModelError(f"cannot read the equation {equation!r}")
        before, ellipsis, after = parts.groups()
        if rank is not None:
            hidden = rank - len(before + after)
            if hidden < 0 or (hidden and not ellipsis):
                raise ModelError(f"the term {text!r} does not fit a tensor of rank {rank}")
        return [*before, *range(-hidden if ellipsis else 0, 0), *after]

    if inputs.count(",") + 1 != len(ranks):
        raise ModelError(f"the equation {equation!r} does not have a term for each of {len(ranks)} inputs")
    terms = [labels(text, rank) for text, rank in zip(inputs.split(","), ranks, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if isinstance(label, str) and n == 1))
    wanted = labels(output, None, sum(isinstance(label, int) for label in counts))
    if len(set(wanted)) != len(wanted) or not counts.keys() >= set(wanted):
        raise ModelError(f"the result of {equation!r} repeats a label, or has one that no input has")
    return terms, wanted


def _diagonal(x: Tensor, term: Sequence[_Label], sizes: Mapping[_Label, Size]) -> _Factor:
    """An operand with one axis for each of its labels, broadcast to that label's size."""
    labels = list(dict.fromkeys(term))

    def element(*index: Expr) -> Expr:
        return T.broadcast_load(x, [index[labels.index(label)] for label in term])

    return _Factor(T.map([sizes[label] for label in labels], element, x.dtype), labels)


def _summed(factor: _Factor, kept: Collection[_Label]) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    tensor = T.reduce_axes("add", factor.tensor, axes) if axes else factor.tensor
    return _Factor(tensor, [label for label in factor.labels if label in kept])


def _ordered(factor: _Factor, labels: Sequence[_Label]) -> Tensor:
    return T.transpose(factor.tensor, [factor.labels.index(label) for label in labels])


def _contracted(a: _Factor, b: _Factor, kept: Collection[_Label], sizes: Mapping[_Label, Size]) -> _Factor:
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(factor: _Factor, *groups: list[_Label]) -> Tensor:
        shape = [*(sizes[label] for label in batch), *(T.product(sizes[label] for label in group) for group in groups)]
        return T.reshape(_ordered(factor, batch + groups[0] + groups[1]), shape)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    labels = batch + rows + columns
    product = T.matmul(left, right) if inner else left * right
    return _Factor(T.reshape(product, [sizes[label] for label in labels]), labels)
