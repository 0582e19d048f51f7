"""Wall-clock time, NumPy in and out."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer._frontend.files import ModelSource
from glinfer.backend import DeviceInfo
from glinfer.diagnostics._trial import Inputs, Shapes, Trial, open_trial
from glinfer.errors import InputError


@dataclass(frozen=True)
class Benchmark:
    """All times are in seconds. The first run plans and compiles; the others are warm."""

    device: DeviceInfo
    inputs: dict[str, tuple[int, ...]]
    load: float
    first_run: float
    runs: int
    fastest: float
    median: float
    p90: float
    peak_bytes: int
    host_nodes: dict[str, str]


def bench(
    model: ModelSource, inputs: Inputs = None, *, shapes: Shapes = None, runs: int = 20, **options: Any
) -> Benchmark:
    """Time loading, the first run, and `runs` more."""
    if runs < 1:
        raise InputError(f"runs must be at least 1, not {runs}")
    start = time.perf_counter()
    with open_trial(model, inputs, shapes, options) as trial:
        load, first_run = time.perf_counter() - start, _seconds_of_a_run(trial)
        trial.warm_up()
        warm = [_seconds_of_a_run(trial) for _ in range(runs)]
        fastest, median, p90 = np.percentile(warm, [0, 50, 90]).tolist()
        device = trial.session._context.device
        _, peak = device.call(device.memory)
        return Benchmark(
            device.info, trial.shapes, load, first_run, runs, fastest, median, p90, peak, trial.session.host_nodes
        )


def _seconds_of_a_run(trial: Trial) -> float:
    start = time.perf_counter()
    trial.run()
    return time.perf_counter() - start
