"""Looking inside a model: what the commands `inspect`, `profile`, `check`, `bench` and `tune` do, from Python.

Each function takes a model, the `inputs` that you have, and the keywords of `InferenceSession`. Missing inputs are
generated, in the `shapes` given. Each returns plain dataclasses, which `dataclasses.asdict` makes ready for JSON.
"""

from glinfer.diagnostics._bench import Benchmark, bench
from glinfer.diagnostics._check import Comparison, Difference, check
from glinfer.diagnostics._inspect import Inspection, Launch, Placement, Shader, inspect
from glinfer.diagnostics._profile import Profile, Timing, profile
from glinfer.diagnostics._tune import Tuning, tune

__all__ = [
    "Benchmark", "Comparison", "Difference", "Inspection", "Launch", "Placement", "Profile", "Shader", "Timing",
    "Tuning", "bench", "check", "inspect", "profile", "tune",
]  # fmt: skip
