"""Plans models for GPUs that are not here, with the limits that glinfer looks up by their names. Nothing is run."""

import numpy as np

import glinfer
from glinfer.backend import DeviceInfo, Executable
from glinfer_wgpu_gl._compile.assembly import assemble
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._target import Limits, Target


def target_of(vendor, name, kind, shared_bytes=65536):
    typical = typical_limits(vendor, DeviceInfo("gl", 0, name, kind))
    return Target("glsl", Limits(1024, shared_bytes, 16, 2**31 - 1, 2**34, **typical))


def planned_shaders(target, model, all_feeds):
    """Each distinct shader of the plans for some feeds, with a step that it serves."""
    shaders = {}

    class NotRun(Executable):
        def __init__(self, schedule):
            self.schedule = schedule
            shaders.update(zip(assemble(schedule, device).sources, schedule.steps, strict=True))

        def run(self, symbols, inputs, keep):
            return [np.zeros(self.schedule.guards.evaluator(y.shape)(*symbols), y.dtype) for y in self.schedule.outputs]

    with glinfer.InferenceSession(model, "gl", host_fallback=False) as session:
        session._archive, device = None, session._context.device
        device.target, device.limits, device.load = target, target.limits, NotRun
        for feeds in all_feeds:
            session.run(None, feeds)
    return shaders
