"""Plans models for GPUs that are not here, with the limits that glinfer looks up by their names. Nothing is run."""

from types import SimpleNamespace

import numpy as np

import glinfer
from glinfer.backend import Backend, DeviceInfo, ProgramExecutable
from glinfer.program import evaluator
from glinfer_wgpu_gl._compile.device import TargetDevice
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._target import Limits, Target


def target_of(vendor, name, kind, shared_bytes=65536):
    typical = typical_limits(vendor, DeviceInfo("gl", 0, name, kind))
    return Target("glsl", Limits(1024, shared_bytes, 16, 2**31 - 1, 2**34, **typical))


class _NotRun(ProgramExecutable):
    def __init__(self, program):
        self._outputs = program.outputs

    def run(self, symbols, inputs, keep):
        return [np.zeros(evaluator(y.shape)(*symbols), y.dtype) for y in self._outputs]


def planned_shaders(target, model, all_feeds):
    """Each distinct shader of the plans for some feeds, with a step that it serves."""
    shaders = {}

    class Absent(TargetDevice):
        load_program = _NotRun

        def cache_key(self):
            return None

        def compile(self, schedule):
            program = super().compile(schedule)
            shaders.update({program.shaders[d.shader].source: schedule.steps[d.step] for d in program.dispatches})
            return program

    device = Absent(DeviceInfo("absent", 0, "a GPU that is not here", "discrete"), target)
    backends = glinfer.hookimpl(lambda: [Backend("absent", lambda: [device.info], lambda _: device, priority=None)])
    plugin = SimpleNamespace(glinfer_backends=backends)
    with glinfer.InferenceSession(model, "absent", host_fallback=False, plugins=[plugin]) as session:
        for feeds in all_feeds:
            session.run(None, feeds)
    return shaders
