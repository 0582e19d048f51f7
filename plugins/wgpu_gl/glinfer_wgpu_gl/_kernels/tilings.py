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
    stages: int = 1  # with two, the next tile is stored while this one is read
    splits: int = 1  # workgroups that share the depth; a second step adds their results
    kmajor: int = 0

    @property
    def team(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def threads(self) -> int:
        return self.team * self.slices

    @property
    def stage_vectors(self) -> int:
        return self.rows * (self.depth // 4 + 1) + self.depth * self.columns // 4

    @property
    def shared_vectors(self) -> int:
        return max(self.stages * self.stage_vectors, 4 * self.threads * (self.slices > 1))

    def fits(self, limits: Limits) -> bool:
        return self.threads <= limits.invocations and 16 * self.shared_vectors <= limits.shared_bytes


SHAPES = (
    Tiling(128, 128, 16, 8, 8, stages=2),
    Tiling(128, 128, 8, 8, 8),
    Tiling(128, 64, 16, 8, 8),
    Tiling(64, 64, 16, 4, 4),
    Tiling(128, 32, 16, 4, 4),
    Tiling(32, 32, 32, 4, 4, slices=4),
)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_FILE = "tilings 1"


def predicted_microseconds(problem: Problem, tiling: Tiling, cores: int) -> float:
    groups = (
        problem.batch
        * math.ceil(problem.rows / tiling.rows)
        * math.ceil(problem.columns / tiling.columns)
        * tiling.splits
    )
    turns = math.ceil(problem.depth / tiling.splits / tiling.depth)
    rate = 170e3 if tiling.thread_rows * tiling.thread_columns >= 64 else 110e3
    turn = tiling.rows * tiling.columns * tiling.depth / rate
    time = turns * max(math.ceil(groups / cores) * turn, 0.4 + turn)
    if tiling.splits > 1:
        time += 3 + 8 * tiling.splits * problem.batch * problem.rows * problem.columns / (cores * 15e3)
    return time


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
        del self._tuned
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
    return sorted(found, key=lambda tiling: predicted_microseconds(problem, tiling, limits.cores))
