"""Dispatch splitting: keeps each dispatch within a grid's limits and a watchdog's patience, and lays out uniforms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glinfer.dtypes import Array
from glinfer.program import Formula, evaluator
from glinfer_wgpu_gl._program import COMMON_UNIFORMS, Dispatch
from glinfer_wgpu_gl._target import ALIGNMENT, Limits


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
        self._groups_at = evaluator(dispatch.groups for dispatch in dispatches)
        self._flops_at = evaluator(dispatch.flops for dispatch in dispatches)
        blocks: dict[tuple[Formula, ...], int] = {}
        self._blocks = [blocks.setdefault(dispatch.uniforms, len(blocks)) for dispatch in dispatches]
        words = COMMON_UNIFORMS + max(map(len, blocks), default=0)
        self.block_bytes = -(-4 * words // ALIGNMENT) * ALIGNMENT
        self._shape = max(len(blocks), 1), self.block_bytes // 4
        self._values_at = evaluator(size for sizes in blocks for size in sizes)
        starts = {sizes: block * self._shape[1] + COMMON_UNIFORMS for sizes, block in blocks.items()}
        self._places = np.fromiter((start + n for sizes, start in starts.items() for n in range(len(sizes))), np.intp)

    def whole(self, symbols: tuple[int, ...]) -> Sequence[int] | None:
        """Each dispatch's workgroups, if none needs splitting and all fit one submission, as is usual."""
        groups = self._groups_at(*symbols)
        return groups if max(groups, default=0) <= self._most and sum(self._flops_at(*symbols)) < self._budget else None

    def uniforms(self, symbols: tuple[int, ...]) -> Array:
        """The blocks of the dispatches' first parts."""
        table = np.zeros(self._shape, np.int32)
        table.put(self._places, self._values_at(*symbols))
        return table

    def split(self, symbols: tuple[int, ...]) -> tuple[list[Part], Array]:
        """The parts of all the dispatches, and their blocks of uniforms."""
        blocks = {(block, 0): block for block in range(self._shape[0])}  # by a dispatch's block and first workgroup
        parts, pending = [], 0
        for n, (groups, flops) in enumerate(zip(self._groups_at(*symbols), self._flops_at(*symbols), strict=True)):
            span = min(-(-groups // (flops // self._budget + 1)), self._most**2)
            for first in range(0, groups, span):
                share, count = flops * span // groups, min(span, groups - first)
                starts = pending > 0 and pending + share > self._budget
                pending = share if starts else pending + share
                block, rows = blocks.setdefault((self._blocks[n], first), len(blocks)), -(-count // self._most)
                waits = self._dispatches[n].after_barrier and not first
                parts.append(Part(n, block, -(-count // rows), rows, waits, starts))
        table = self.uniforms(symbols)[[block for block, _ in blocks]]
        table[:, 1] = [first for _, first in blocks]
        return parts, table
