"""Measures a device's choices of kernel on a model, so that later sessions take the fastest."""

import logging
from dataclasses import dataclass
from typing import Any

from glinfer._frontend.files import ModelSource
from glinfer.backend import DeviceInfo
from glinfer.diagnostics._profile import Profile, profile_of
from glinfer.diagnostics._trial import Inputs, Shapes, open_trial, with_shaders
from glinfer.errors import InputError

_log = logging.getLogger("glinfer")
_RUNS = 5


@dataclass(frozen=True)
class Tuning:
    """The kernels' seconds on the device in one run, with the default choices and with the tuned ones."""

    device: DeviceInfo
    inputs: dict[str, tuple[int, ...]]
    before: float
    after: float


def tune(
    model: ModelSource, inputs: Inputs = None, *, shapes: Shapes = None, trials: int = 12, **options: Any
) -> Tuning:
    """Profile the model with each kernel's `trials` most promising choices. The device remembers the fastest."""
    if trials < 1:
        raise InputError(f"trials must be at least 1, not {trials}")

    def attempt(rank: int | None) -> Profile:
        with open_trial(model, inputs, shapes, with_shaders(options)) as trial:
            if rank is not None:
                trial.session._context.device.tune(rank)
            return profile_of(trial, _RUNS)

    default = attempt(0)
    for rank in range(1, trials):
        _log.info("tuning: trial %d of %d", rank + 1, trials)
        attempt(rank)
    return Tuning(default.device, default.inputs, default.seconds, attempt(None).seconds)
