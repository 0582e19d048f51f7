"""How a kernel says that its work depends on sizes that are known only when it runs.

A Program holds the dispatches of every variant. Those that a run does not need have no workgroups in it.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from glinfer import ir
from glinfer.ir import Size, Tensor
from glinfer_wgpu_gl._compile.shader import Launch


class Ladder(NamedTuple):
    """A size, and the values at which it is cut into buckets. Each of them is the greatest of its bucket."""

    size: Size
    rungs: Iterable[int]


class Span(NamedTuple):
    size: Size
    low: int
    high: int


class Case(NamedTuple):
    key: Any
    #: 1 in the runs that take this case, and otherwise 0.
    when: Size
    #: What is known of the ladders' sizes in those runs.
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Rewritten:
    """The step, computed by other kernels after a rewrite of its primitive."""

    rewrite: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Switch:
    """`choose` takes the greatest size of one bucket of each ladder, and `work` is given what it chose."""

    ladders: Sequence[Ladder]
    choose: Callable[..., Hashable]
    work: "Callable[[Any], Work]"

    def cases(self, known: Sequence[Span]) -> Iterator[Case]:
        """Each choice that a run can make, given what the switches around this one have decided."""
        *outer, last = (_buckets(ladder, known) for ladder in self.ladders)
        boxes: dict[Hashable, list[tuple[Span, ...]]] = {}
        for spans in itertools.product(*outer):
            for key, run in _runs(last, [self.choose(*(x.high for x in (*spans, span))) for span in last]):
                boxes.setdefault(key, []).append((*spans, run))
        whole = [_hull(buckets) for buckets in (*outer, last)]
        for key, cells in boxes.items():
            when = sum(ir.product(map(_is_inside, cell, whole)) for cell in cells) if len(boxes) > 1 else 1
            yield Case(key, ir.condition(when), tuple(map(_hull, zip(*cells, strict=True))))


@dataclass(frozen=True)
class HeadAndTail:
    """The launches of an Append. The head is left out of a run in which the output shares its input's memory."""

    head: Launch
    tail: Launch


#: None where another step does the work.
Work: TypeAlias = Launch | Rewritten | Switch | HeadAndTail | None


def powers(ratio: int, first: int, last: int) -> list[int]:
    """A geometric series from `first`, up to the first term that reaches `last`."""
    terms = [max(first, 1)]
    while terms[-1] < last:
        terms.append(terms[-1] * ratio)
    return terms


def _buckets(ladder: Ladder, known: Sequence[Span]) -> list[Span]:
    size = ladder.size
    if isinstance(size, int):
        return [Span(size, size, size)]
    low, high = max(ir.lower_bound(size), 0), ir.upper_bound(size)
    for span in known:
        if isinstance(span.size, ir.Sym) and (factor := ir.exact_quotient(size, span.size)) is not None:
            low, high = max(low, span.low * ir.lower_bound(factor)), min(high, span.high * ir.upper_bound(factor))
    tops = [*sorted({rung for rung in ladder.rungs if max(low, ir.known_factor(size)) <= rung < high}), max(high, 1)]
    return [Span(size, start, top) for start, top in zip([low, *(top + 1 for top in tops)], tops, strict=False)]


def _runs(spans: Sequence[Span], keys: Sequence[Hashable]) -> Iterator[tuple[Hashable, Span]]:
    for key, run in itertools.groupby(zip(keys, spans, strict=True), lambda pair: pair[0]):
        yield key, _hull([span for _, span in run])


def _hull(spans: Sequence[Span]) -> Span:
    return Span(spans[0].size, min(span.low for span in spans), max(span.high for span in spans))


def _is_inside(span: Span, whole: Span) -> Size:
    below_its_end = 1 if span.high == whole.high else ir.at_most(span.size, span.high)
    return ir.condition(below_its_end - (0 if span.low == whole.low else ir.at_most(span.size, span.low - 1)))
