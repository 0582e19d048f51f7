"""One session's use of a compute driver: the kernel set compiles for its Target, and the runtime replays that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from glinfer.backend import DeviceTensor, Worker
from glinfer.dtypes import DType
from glinfer_wgpu_gl._compile.device import TargetDevice
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._program import Program
from glinfer_wgpu_gl._runtime.autotuning import Autotuner
from glinfer_wgpu_gl._runtime.driver import Driver, Job, Transfer
from glinfer_wgpu_gl._runtime.executable import ComputeExecutable
from glinfer_wgpu_gl._runtime.memory import BufferTensor, Memory
from glinfer_wgpu_gl._target import Target

_Result = TypeVar("_Result")


class ComputeDevice(TargetDevice):
    def __init__(self, driver: Driver, options: Mapping[str, Any]) -> None:
        limits, halves = driver.limits.lowered(options.get("limits") or {}), options.get("precision") == "float16"
        self.driver, self.pool, self._autotuner = driver, Memory(driver, limits), Autotuner(driver.info)
        self.plans_off_thread = driver.has_a_thread
        super().__init__(driver.info, Target(driver.dialect, limits, halves, self._autotuner.tuning(), driver.features))
        if driver.dialect == "vulkan":
            self.families += ("gl",)  # `auto` used to take `gl`, and the same GLSL serves both

    def load_program(self, program: Program) -> ComputeExecutable:
        trial = self.target.tuning.trial
        on_profile = None if trial is None else functools.partial(self._autotuner.record, trial, program.choices)
        return ComputeExecutable(program, self.driver, self.pool, self.limits, on_profile)

    def call(self, function: Callable[[], _Result]) -> _Result:
        Worker.refuse_fork()
        return self.driver.call(function)

    def adopt(self, value: object, dtype: DType, shape: Sequence[int | None] | None) -> DeviceTensor | None:
        imported = self.driver.import_from(value, dtype, (None,) if shape is None else shape)
        return None if imported is None else BufferTensor(self.driver, *imported, dtype)

    def write(self, tensor: DeviceTensor, target: object) -> None:
        if not isinstance(tensor, BufferTensor) or tensor.driver is not self.driver:
            array, form = tensor.numpy(), Format.wide(tensor.dtype)
            tensor = self.pool.tensor(array.shape, array.dtype, form.nbytes(max(array.size, 1)))
            self.driver.submit(Job(uploads=[Transfer(tensor.buffer, array, form.dtype)]))
        self.driver.export_to(target, tensor.buffer, tensor.dtype, tensor.shape)

    def tune(self, rank: int) -> None:
        self.target = dataclasses.replace(self.target, tuning=self._autotuner.tuning(rank))

    def describe(self) -> dict[str, Any]:
        live = {f"live_{kind}s": count for kind, count in self.driver.live.items()}
        return {**super().describe(), **live, "programs_compiled": self.driver.compiled}

    def memory(self) -> tuple[int, int]:
        return self.pool.held, self.pool.peak

    def close(self) -> None:
        self.pool.close()
        self.driver.post(self.driver.trim)
