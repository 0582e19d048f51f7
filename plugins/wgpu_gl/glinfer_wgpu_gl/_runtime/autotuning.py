"""Keeps the kernel parameters that `glinfer tune` measured as the fastest on a device."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from glinfer.backend import DeviceInfo, DiskCache
from glinfer.errors import BackendError
from glinfer_wgpu_gl._program import TunedChoice
from glinfer_wgpu_gl._target import Tuning

_ENTRY = "tilings 1"
#: A candidate must take under this share of the best time so far, so that noise does not choose.
_CLEAR_WIN = 0.97


class Autotuner:
    """One session's view of a device's stored results, as they were when it opened."""

    def __init__(self, info: DeviceInfo) -> None:
        self._cache = DiskCache(info, "tuning")
        self._best = self._read()
        self._samples: dict[tuple[str, tuple[int, ...]], list[float]] = {}

    def tuning(self, trial: int | None = None) -> Tuning:
        return Tuning({problem: tuple(parameters) for problem, (parameters, _) in sorted(self._best.items())}, trial)

    def record(self, trial: int, choices: Sequence[TunedChoice], step_seconds: Mapping[int, float]) -> None:
        """Take the times of one run, and store the choices whose medians beat those of the trials before."""
        entries = self._read()  # another process may be tuning another model
        seconds: dict[tuple[str, tuple[int, ...]], list[float]] = {}
        for choice in choices:
            total = sum(step_seconds[step] for step in choice.steps)
            seconds.setdefault((choice.problem, choice.parameters), []).append(total)
        for (problem, parameters), times in seconds.items():
            samples = self._samples.setdefault((problem, parameters), [])
            samples.append(statistics.mean(times))
            best, median = self._best.get(problem), statistics.median(samples)
            wins = best is None or trial == 0 or median < _CLEAR_WIN * best[1]
            entries[problem] = (parameters, median) if wins else best
        if not self._cache.write({_ENTRY: json.dumps(entries).encode()}):
            raise BackendError(f"cannot store the tuning in {self._cache.folder}: set GLINFER_CACHE_DIR")

    def _read(self) -> dict[str, Any]:
        """For each problem, its best parameters and their seconds."""
        return dict(json.loads(self._cache.read(_ENTRY) or "{}"))
