"""Chooses a GEMM's tile sizes and split-K: what autotuning measured on this device, or else by a cost model."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glinfer.ir import Primitive, Size, Tensor
from glinfer_wgpu_gl._target import Limits, Tuning


class Problem(NamedTuple):
    """A GEMM's sizes. Rows, columns and depth are BLAS's M, N and K."""

    batch: int
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Tiling:
    """How a GEMM is divided among workgroups, and a workgroup's tile among its threads."""

    rows: int  # of a workgroup's tile
    columns: int
    depth: int  # taken at each turn
    thread_rows: int
    thread_columns: int
    slices: int = 1  # sliced-K: teams in a workgroup that share the depth
    split_k: int = 1  # workgroups that share the depth; a second step adds their results

    @property
    def team(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def threads(self) -> int:
        return self.team * self.slices

    @property
    def a_pitch(self) -> int:
        """The scalars in four levels of A's shared tile, with padding against bank conflicts."""
        return 4 * self.rows + (8 if self.depth <= 16 else 4)

    @property
    def a_scalars(self) -> int:
        return self.depth // 4 * self.a_pitch

    @property
    def b_vectors(self) -> int:
        return max(self.depth * self.columns // 4, 4 * self.threads * (self.slices > 1))

    @property
    def shared_bytes(self) -> int:
        return 4 * self.a_scalars + 16 * self.b_vectors

    def registers(self, *, prefetching: bool = False) -> int:
        """An estimate of a thread's registers, fitted to Intel's compiler, which keeps two copies of each sum."""
        copied = sum(-(-side * self.depth // (4 * self.threads)) for side in (self.rows, self.columns))
        block = self.thread_rows * self.thread_columns + self.thread_rows + self.thread_columns
        return 4 + 2 * block + (7 if prefetching else 3) * copied

    def fits(self, limits: Limits) -> bool:
        return (
            self.threads <= limits.invocations
            and self.shared_bytes <= limits.shared_bytes
            and self.registers() <= limits.registers
        )


@dataclass(frozen=True)
class MatrixTiling:
    """How a GEMM on matrix units is divided among workgroups, and a workgroup's tile among its subgroups."""

    rows: int
    columns: int
    depth: int  # in halves. A turn takes twice as many bytes
    subgroup_rows: int
    subgroup_columns: int
    split_k: int = 1

    @property
    def subgroups(self) -> int:
        return self.rows // self.subgroup_rows * (self.columns // self.subgroup_columns)

    @property
    def shared_bytes(self) -> int:
        """An upper bound, whichever way B lies. Each line of a tile is padded against bank conflicts."""
        b = max(self.columns * (self.depth + 8), self.depth * (self.columns + 8))
        return max(2 * (self.rows * (self.depth + 8) + b), self.subgroups * 64 * (self.subgroup_columns + 4))

    def fits(self, limits: Limits, lanes: int) -> bool:
        threads = self.subgroups * lanes
        fetched = (self.rows + self.columns) * self.depth // 2 // threads
        registers = 3 * self.subgroup_rows * self.subgroup_columns // 2 // lanes + fetched + 16
        return (
            threads <= min(limits.invocations, 256)
            and self.shared_bytes <= limits.shared_bytes
            and (registers <= min(limits.registers, 255) or self == MATRIX_SHAPES[-1])
        )


AnyTiling = Tiling | MatrixTiling


@dataclass(frozen=True, eq=False)
class Gemm(Primitive):
    """A MatMul whose tiling is chosen. Bytes are summed in int32, and an unsigned one counts as 128 less."""

    a: Tensor
    b: Tensor
    tiling: AnyTiling
    problem: Problem
    #: Whether the result is [rows, *batch, columns], as the channels of a grouped convolution lie.
    rows_first: bool = False

    def flops_each(self) -> Size:
        return 2 * self.a.shape[-1]

    def fuses_prologue(self, operand: Tensor) -> bool:
        return operand is self.a and not isinstance(self.tiling, MatrixTiling)


@dataclass(frozen=True, eq=False)
class AnySizeGemm(Primitive):
    """A Gemm with no tiling yet. It gets a variant for each range of its sizes."""

    a: Tensor
    b: Tensor
    on_matrix_units: bool
    rows_first: bool = False

    flops_each = Gemm.flops_each

    def fuses_prologue(self, operand: Tensor) -> bool:
        return operand is self.a and not self.on_matrix_units


MATRIX_SHAPES = (
    MatrixTiling(128, 128, 64, 64, 32),
    MatrixTiling(128, 128, 32, 64, 64),
    MatrixTiling(128, 64, 64, 32, 32),
    MatrixTiling(128, 64, 32, 64, 32),
    MatrixTiling(64, 64, 64, 32, 32),
    MatrixTiling(128, 32, 32, 32, 32),
    MatrixTiling(128, 16, 32, 32, 16),
    MatrixTiling(32, 64, 64, 16, 32),
    MatrixTiling(16, 64, 128, 16, 16),
    MatrixTiling(32, 32, 32, 16, 16),
)
SHAPES = (
    Tiling(64, 128, 16, 8, 8),
    Tiling(128, 64, 16, 8, 8),
    Tiling(64, 64, 16, 8, 4),
    Tiling(64, 32, 16, 4, 4),
    Tiling(128, 16, 16, 4, 4),
    Tiling(32, 64, 32, 8, 4, slices=2),
    Tiling(32, 32, 32, 4, 4, slices=2),
    Tiling(32, 32, 32, 4, 4, slices=4),
    Tiling(32, 32, 64, 8, 4, slices=4),
    Tiling(16, 32, 64, 4, 4, slices=4),
    Tiling(16, 32, 64, 4, 4, slices=8),
    Tiling(16, 16, 64, 4, 4, slices=8),
)
#: These stand in for the large tiles above, where those exceed the register budget.
LEAN_SHAPES = (Tiling(64, 64, 16, 4, 4), Tiling(32, 64, 16, 4, 4), Tiling(128, 16, 8, 4, 4))
#: For a software renderer, which compiles these in a fifth of the time, and runs them faster too.
SHALLOW_SHAPES = (Tiling(64, 64, 4, 8, 8), Tiling(32, 32, 4, 8, 8), Tiling(64, 16, 4, 8, 8), Tiling(8, 64, 4, 4, 8))
_SPLIT_K = (1, 2, 3, 4, 6, 8, 12, 16)
_LAUNCH_MICROSECONDS, _TOLERATED_LOSS, _MOST_TILINGS = 3, 1.08, 6


def _predicted_microseconds(problem: Problem, tiling: Tiling, cores: int) -> Any:
    """A GEMM's cost on a GPU, fitted to a sweep on an H100. It only ranks tilings, and autotuning corrects that.

    The problem's sizes may be arrays.
    """
    tiles = -(-problem.rows // tiling.rows) * -(-problem.columns // tiling.columns)
    groups_per_core = -(-problem.batch * tiles * tiling.split_k // cores)
    turns = -(-problem.depth // (tiling.split_k * tiling.depth))
    area = tiling.rows * tiling.columns
    shared_reads = area * tiling.depth * (1 / tiling.thread_rows + 1 / tiling.thread_columns)
    busy = groups_per_core * (7.7e-6 * shared_reads + 6.4e-5 * (tiling.rows + tiling.columns) * tiling.depth)
    registers = tiling.threads * (tiling.thread_rows * tiling.thread_columns + 130)
    side_by_side = max(1, min(32e3 / tiling.shared_bytes, 65536 / registers))
    waves = (groups_per_core + side_by_side + abs(groups_per_core - side_by_side)) / 2 / side_by_side  # at least 1
    waiting = waves * (0.27 + 1.3e-3 * area * tiling.depth / tiling.threads)
    storing = groups_per_core * 1e-4 * area * (1 + 0.9 * (tiling.slices - 1))
    partial_sums = tiling.split_k * problem.batch * problem.rows * problem.columns
    adding = 6 + 3e-4 * partial_sums / cores if tiling.split_k > 1 else 0
    return turns * (busy**2 + waiting**2) ** 0.5 + storing + adding


def _microseconds_on_matrix_units(problem: Problem, tiling: MatrixTiling, cores: int) -> Any:
    """The same for matrix units, which wait for the tiles to pass through shared memory more than they compute."""
    tiles = -(-problem.rows // tiling.rows) * -(-problem.columns // tiling.columns)
    groups_per_core = -(-problem.batch * tiles * tiling.split_k // cores)
    turns = -(-problem.depth // (tiling.split_k * tiling.depth))
    area, copied = tiling.rows * tiling.columns, (tiling.rows + tiling.columns) * tiling.depth
    shared_reads = area * tiling.depth * (1 / tiling.subgroup_rows + 1 / tiling.subgroup_columns)
    busy = groups_per_core * (3.4e-6 * shared_reads + 3e-5 * copied)
    side_by_side = max(1, 65536 // (area + copied // 2 + 2400 * tiling.subgroups))
    waves = -(-groups_per_core // side_by_side)
    waiting = waves * (0.17 + 2.9e-4 * copied / tiling.subgroups)
    partial_sums = tiling.split_k * problem.batch * problem.rows * problem.columns
    adding = 2 + 1e-4 * partial_sums / cores if tiling.split_k > 1 else 0
    return turns * (busy**2 + waiting**2) ** 0.5 + groups_per_core * 3.8e-4 * area + adding


def _operations(problem: Problem, tiling: AnyTiling) -> Any:
    """A GEMM's cost on a CPU, for each level of the depth. A load takes about as long as eight sums."""
    area = -(-problem.rows // tiling.rows) * tiling.rows * -(-problem.columns // tiling.columns) * tiling.columns
    return area * (1 + 8 / tiling.rows + 8 / tiling.columns)


@dataclass(frozen=True)
class Tilings:
    """The tilings that fit a device. `lanes` is the size of a subgroup if they are for matrix units, or else 0."""

    limits: Limits
    lanes: int = 0

    def choose(self, problem: Problem, tuning: Tuning) -> AnyTiling:
        """The tiling that autotuning is trying, or else the one that it found, or else the most promising."""
        candidates = _ranked(self, problem)
        if tuning.trial is not None:
            return candidates[min(tuning.trial, len(candidates) - 1)]
        tuned = tuning.choices.get(problem_key(problem, self.lanes > 0))
        return next((tiling for tiling in candidates if dataclasses.astuple(tiling) == tuned), candidates[0])

    def tuned(self, tuning: Tuning) -> Iterator[tuple[Problem, AnyTiling]]:
        """The problems that autotuning has measured, each with its tiling."""
        for key in tuning.choices:
            problem = Problem(*map(int, key.split()[:4]))
            if key == problem_key(problem, self.lanes > 0):
                yield problem, self.choose(problem, tuning)

    def choose_few(self, problems: Sequence[Problem]) -> list[AnyTiling]:
        """A tiling for each of a series of problems. Each is a shader, so as few are taken as come near the best."""
        if self.limits.is_a_cpu:
            return [_ranked(self, problems[len(problems) // 2])[0]] * len(problems)
        candidates = _candidates(self, min(problem.depth for problem in problems))
        sizes = Problem(*np.array(problems, np.float64).T)
        costs = np.array([self.cost(sizes, tiling) for tiling in candidates]) + _LAUNCH_MICROSECONDS
        losses = costs / costs.min(axis=0)
        taken, so_far = list[int](), np.full(len(problems), np.inf)
        while so_far.max() > _TOLERATED_LOSS and len(taken) < _MOST_TILINGS:
            with_each = np.minimum(losses, so_far)
            taken.append(int(np.argmin((np.maximum(with_each, 1.02) ** 4).sum(axis=1))))
            so_far = with_each[taken[-1]]
        return [candidates[taken[n]] for n in losses[taken].argmin(axis=0)]

    def cost(self, problem: Problem, tiling: AnyTiling) -> Any:
        if self.limits.is_a_cpu:
            return _operations(problem, tiling)
        if isinstance(tiling, MatrixTiling):
            return _microseconds_on_matrix_units(problem, tiling, self.limits.cores)
        return _predicted_microseconds(problem, tiling, self.limits.cores)


def problem_key(problem: Problem, on_matrix_units: bool) -> str:
    """A problem's name among the results of autotuning."""
    return " ".join(map(str, problem)) + " on matrix units" * on_matrix_units


@functools.lru_cache(1024)
def _ranked(tilings: Tilings, problem: Problem) -> list[AnyTiling]:
    """The most promising first."""
    return sorted(_candidates(tilings, problem.depth), key=functools.partial(tilings.cost, problem))


@functools.lru_cache(256)
def _candidates(tilings: Tilings, depth: int) -> list[AnyTiling]:
    limits, shapes = tilings.limits, list[AnyTiling]()
    if limits.is_a_cpu:
        return [*MATRIX_SHAPES[-1:]] if tilings.lanes else [*SHALLOW_SHAPES]
    if tilings.lanes:
        shapes += [shape for shape in MATRIX_SHAPES if shape.fits(limits, tilings.lanes)]
    else:
        is_tight = any(shape.registers() > limits.registers for shape in SHAPES)
        shapes += [shape for shape in SHAPES + LEAN_SHAPES * is_tight if shape.fits(limits)]
    return [
        dataclasses.replace(shape, split_k=split_k)
        for shape in shapes
        for split_k in _SPLIT_K
        if split_k == 1 or depth >= 2 * split_k * shape.depth
    ]
