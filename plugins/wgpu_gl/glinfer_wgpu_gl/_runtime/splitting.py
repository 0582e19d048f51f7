"""Dispatch splitting: keeps each dispatch within a grid's limits and a watchdog's patience, and lays out uniforms."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glinfer.dtypes import Array
from glinfer.errors import UnsupportedError
from glinfer.program import Formula, evaluator
from glinfer_wgpu_gl._program import COMMON_UNIFORMS, Dispatch
from glinfer_wgpu_gl._target import Limits, aligned

_INT32 = range(-(2**31), 2**31)


class Part(NamedTuple):
    """All or some of the workgroups of one of a Program's dispatches."""

    dispatch: int
    block: int  # of uniforms
    x: int
    y: int
    after_barrier: bool
    starts_submission: bool


class Splitter:
    """Dispatches with equal uniforms share a block of them. A dispatch's first part always takes the same block."""

    def __init__(self, dispatches: Sequence[Dispatch], limits: Limits) -> None:
        self._dispatches, self._budget, self._most = dispatches, limits.submission_flops, limits.groups
        # Layers repeat, so a run evaluates each different formula once.
        counts: dict[Formula, int] = {}
        #: For each dispatch, the position of its workgroups among those that `groups` gives.
        self.counted_at = [counts.setdefault(dispatch.groups, len(counts)) for dispatch in dispatches]
        self.groups, self._flops_at = evaluator(counts), evaluator(dispatch.flops for dispatch in dispatches)
        flops = collections.Counter(dispatch.flops for dispatch in dispatches)
        self._all_flops_at = evaluator([("+", 0, 0, *(("*", n, formula) for formula, n in flops.items()))])
        blocks: dict[tuple[Formula, ...], int] = {}
        self._blocks = [blocks.setdefault(dispatch.uniforms, len(blocks)) for dispatch in dispatches]
        words = COMMON_UNIFORMS + max(map(len, blocks), default=0)
        self.block_bytes = aligned(4 * words)
        self._shape = max(len(blocks), 1), self.block_bytes // 4
        sizes: dict[Formula, int] = {}
        self._sources = np.array([sizes.setdefault(size, len(sizes)) for block in blocks for size in block], np.intp)
        self._values_at = evaluator(sizes)
        starts = {sizes: block * self._shape[1] + COMMON_UNIFORMS for sizes, block in blocks.items()}
        self._places = np.fromiter((start + n for sizes, start in starts.items() for n in range(len(sizes))), np.intp)

    def is_whole(self, symbols: tuple[int, ...], groups: Sequence[int]) -> bool:
        """Whether no dispatch needs splitting and all fit one submission, as is usual."""
        return max(groups, default=0) <= self._most and self._all_flops_at(*symbols)[0] < self._budget

    def uniforms(self, symbols: tuple[int, ...], groups: Sequence[int]) -> Array:
        """The blocks of the dispatches' first parts."""
        table, values = np.zeros(self._shape, np.int32), self._values_at(*symbols)
        try:
            table.put(self._places, np.array(values, np.int32)[self._sources])
        except OverflowError:
            self._check_unused(values, groups)
            table.put(self._places, np.array([n * (n in _INT32) for n in values], np.int32)[self._sources])
        return table

    def split(self, symbols: tuple[int, ...], counts: Sequence[int]) -> tuple[list[Part], Array]:
        """The parts of all the dispatches that have workgroups, and their blocks of uniforms."""
        blocks = {(block, 0): block for block in range(self._shape[0])}  # by a dispatch's block and first workgroup
        parts, pending, latest_step, waits = [], 0, -1, False
        for n, (dispatch, flops) in enumerate(zip(self._dispatches, self._flops_at(*symbols), strict=True)):
            groups = counts[self.counted_at[n]]
            if dispatch.step != latest_step:  # a step that is left out passes its barrier on
                waits |= dispatch.after_barrier
            if not groups:
                continue
            waits, latest_step = waits or dispatch.step == latest_step, dispatch.step
            span = min(-(-groups // (flops // self._budget + 1)), self._most**2)
            for first in range(0, groups, span):
                share, count = flops * span // groups, min(span, groups - first)
                starts = pending > 0 and pending + share > self._budget
                pending = share if starts else pending + share
                block, rows = blocks.setdefault((self._blocks[n], first), len(blocks)), -(-count // self._most)
                parts.append(Part(n, block, -(-count // rows), rows, waits, starts))
                waits = False
        table = self.uniforms(symbols, counts)[[block for block, _ in blocks]]
        table[:, 1] = [first for _, first in blocks]
        return parts, table

    def _check_unused(self, values: Sequence[int], groups: Sequence[int]) -> None:
        """Raise unless the sizes that are too large for a shader belong to dispatches that are left out."""
        used = {block for block, position in zip(self._blocks, self.counted_at, strict=True) if groups[position]}
        for place, source in zip(self._places, self._sources, strict=True):
            if values[source] not in _INT32 and place // self._shape[1] in used:
                raise UnsupportedError(f"a kernel needs the size {values[source]}, and the limit is 2**31")
