"""How a product is cut into tiles: what `glinfer tune` measured on this device, or else a model of the cost."""

import dataclasses
import functools
import json
import math
from dataclasses import dataclass
from typing import NamedTuple

from glinfer.backend import DeviceInfo
from glinfer_wgpu_gl._cache import DiskCache
from glinfer_wgpu_gl._limits import Limits


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a workgroup's tile
    columns: int
    depth: int  # taken at each turn
    thread_rows: int
    thread_columns: int
    slices: int = 1  # teams in a workgroup that share the depth
    splits: int = 1  # workgroups that share the depth; a second step adds their results

    @property
    def team(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def threads(self) -> int:
        return self.team * self.slices

    @property
    def a_pitch(self) -> int:
        """Scalars for four levels of A's tile. The spare ones send neighbouring threads to different banks."""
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

    def fits(self, limits: Limits) -> bool:
        return self.threads <= limits.invocations and self.shared_bytes <= limits.shared_bytes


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
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_FILE = "tilings 1"


def _predicted_microseconds(problem: Problem, tiling: Tiling, cores: int) -> float:
    """A fit to a sweep of tilings on an H100. Elsewhere only its order matters, and `glinfer tune` corrects that."""
    tiles = math.ceil(problem.rows / tiling.rows) * math.ceil(problem.columns / tiling.columns)
    groups_per_core = math.ceil(problem.batch * tiles * tiling.splits / cores)
    turns = math.ceil(problem.depth / tiling.splits / tiling.depth)
    area = tiling.rows * tiling.columns
    shared_reads = area * tiling.depth * (1 / tiling.thread_rows + 1 / tiling.thread_columns)
    busy = groups_per_core * (7.7e-6 * shared_reads + 6.4e-5 * (tiling.rows + tiling.columns) * tiling.depth)
    registers = tiling.threads * (tiling.thread_rows * tiling.thread_columns + 130)
    side_by_side = max(1, min(32e3 / tiling.shared_bytes, 65536 / registers))
    waiting = max(1, groups_per_core / side_by_side) * (0.27 + 1.3e-3 * area * tiling.depth / tiling.threads)
    storing = groups_per_core * 1e-4 * area * (1 + 0.9 * (tiling.slices - 1))
    partial_sums = tiling.splits * problem.batch * problem.rows * problem.columns
    adding = 6 + 3e-4 * partial_sums / cores if tiling.splits > 1 else 0
    return turns * math.hypot(busy, waiting) + storing + adding


class Tilings:
    """The choices for one device."""

    def __init__(self, info: DeviceInfo, limits: Limits) -> None:
        self._limits, self._cache = limits, DiskCache(info, "tuning")
        #: While tuning: which of each problem's candidates to take.
        self.trial: int | None = None

    def choose(self, problem: Problem) -> Tiling:
        candidates = self.candidates(problem)
        if self.trial is not None:
            return candidates[min(self.trial, len(candidates) - 1)]
        tuned = self._tuned.get(_key(problem))
        return next((tiling for tiling in candidates if list(dataclasses.astuple(tiling)) == tuned), candidates[0])

    def candidates(self, problem: Problem) -> list[Tiling]:
        """The tilings that fit, the most promising first."""
        return _ranked(problem, self._limits)

    def remember(self, best: dict[Problem, Tiling]) -> None:
        self.__dict__.pop("_tuned", None)  # another process may have tuned another model since
        entries = self._tuned | {_key(problem): dataclasses.astuple(tiling) for problem, tiling in best.items()}
        self._cache.write({_FILE: json.dumps(entries).encode()})

    @functools.cached_property
    def _tuned(self) -> dict[str, object]:
        tuned: dict[str, object] = json.loads(self._cache.read(_FILE) or "{}")
        return tuned


def _key(problem: Problem) -> str:
    return " ".join(map(str, problem))


@functools.lru_cache(1024)
def _ranked(problem: Problem, limits: Limits) -> list[Tiling]:
    found = [
        dataclasses.replace(shape, splits=splits)
        for shape in SHAPES
        if shape.fits(limits)
        for splits in _SPLITS
        if splits == 1 or problem.depth >= 2 * splits * shape.depth
    ]
    return sorted(found, key=lambda tiling: _predicted_microseconds(problem, tiling, limits.cores))
