"""Cuts a plan's launches into dispatches within a device's limits, and lays out their uniforms."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from glinfer import ir
from glinfer.dtypes import Array
from glinfer.ir import Guards
from glinfer_wgpu_gl._compile.assembly import Assembly
from glinfer_wgpu_gl._target import ALIGNMENT, Limits


class Cut(NamedTuple):
    """One dispatch."""

    step: int
    block: int  # of uniforms
    x: int
    y: int
    after_barrier: bool
    starts_submission: bool


class Cutter:
    """Steps whose uniforms are equal at any sizes share a block. A step's first dispatch always takes the same one."""

    def __init__(self, assembly: Assembly, guards: Guards, limits: Limits) -> None:
        self._barriers, self._budget, self._most = assembly.barriers, limits.submission_flops, limits.groups
        self._groups_at = guards.evaluator(launch.groups for launch in assembly.launches)
        self._flops_at = guards.evaluator(launch.flops for launch in assembly.launches)
        blocks: dict[Hashable, int] = {}
        self._blocks = [blocks.setdefault(tuple(map(ir.size_key, m.uniforms)), len(blocks)) for m in assembly.modules]
        uniforms = {block: module.uniforms for block, module in zip(self._blocks, assembly.modules, strict=True)}
        vectors = max((module.uniform_vectors for module in assembly.modules), default=1)
        self.block_bytes = -(-16 * vectors // ALIGNMENT) * ALIGNMENT
        self._shape = max(len(blocks), 1), self.block_bytes // 4
        self._values_at = guards.evaluator(size for sizes in uniforms.values() for size in sizes)
        places = (block * self._shape[1] + 2 + n for block, sizes in uniforms.items() for n in range(len(sizes)))
        self._places = np.fromiter(places, np.intp)

    def uncut(self, symbols: tuple[int, ...]) -> Sequence[int] | None:
        """Each step's workgroups, if each is one row of a grid and all fit one submission, as is usual."""
        groups = self._groups_at(*symbols)
        return groups if max(groups, default=0) <= self._most and sum(self._flops_at(*symbols)) < self._budget else None

    def uniforms(self, symbols: tuple[int, ...]) -> Array:
        """The blocks of the steps' first dispatches."""
        table = np.zeros(self._shape, np.int32)
        table.put(self._places, self._values_at(*symbols))
        return table

    def cut(self, symbols: tuple[int, ...]) -> tuple[list[Cut], Array]:
        """The dispatches, and all their blocks."""
        blocks = {(block, 0): block for block in range(self._shape[0])}  # by a step's block and its first workgroup
        cuts, pending = [], 0
        for step, (groups, flops) in enumerate(zip(self._groups_at(*symbols), self._flops_at(*symbols), strict=True)):
            span = min(-(-groups // (flops // self._budget + 1)), self._most**2)
            for first in range(0, groups, span):
                share, count = flops * span // groups, min(span, groups - first)
                starts = pending > 0 and pending + share > self._budget
                pending = share if starts else pending + share
                block, rows = blocks.setdefault((self._blocks[step], first), len(blocks)), -(-count // self._most)
                cuts.append(Cut(step, block, -(-count // rows), rows, self._barriers[step] and not first, starts))
        table = self.uniforms(symbols)[[block for block, _ in blocks]]
        table[:, 1] = [first for _, first in blocks]
        return cuts, table
