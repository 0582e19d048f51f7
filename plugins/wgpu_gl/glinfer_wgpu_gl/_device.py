"""One session's use of a compute driver: the kernel set compiles for its Target, and the runtime replays that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from glinfer.backend import DeviceTensor, Schedule, Step, Worker
from glinfer.dtypes import DType
from glinfer.ir import Tensor
from glinfer_wgpu_gl import _program
from glinfer_wgpu_gl._compile.compiler import compile_schedule
from glinfer_wgpu_gl._compile.device import TargetDevice
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._matrix_units import MatrixUnits
from glinfer_wgpu_gl._program import Program
from glinfer_wgpu_gl._runtime.autotuning import Autotuner
from glinfer_wgpu_gl._runtime.driver import Driver, Job, Transfer
from glinfer_wgpu_gl._runtime.executable import ComputeExecutable
from glinfer_wgpu_gl._runtime.memory import BufferTensor, Memory, lies_as
from glinfer_wgpu_gl._target import Target

_Result = TypeVar("_Result")


class ComputeDevice(TargetDevice):
    def __init__(self, driver: Driver, options: Mapping[str, Any]) -> None:
        limits, halves = driver.limits.lowered(options.get("limits") or {}), options.get("precision") == "float16"
        self.driver, self.pool, self._autotuner = driver, Memory(driver, limits), Autotuner(driver.info)
        self.plans_off_thread = driver.has_a_thread
        self._units = MatrixUnits(driver.info, driver.features, options.get("matrix_units"))
        self._started: list[object] = []
        tuning = self._autotuner.tuning()
        super().__init__(driver.info, Target(driver.dialect, limits, halves, tuning, self._units.features(), True))
        if driver.dialect == "vulkan":
            self.families += ("gl",)  # `auto` used to take `gl`, and the same GLSL serves both

    def target_for(self, subject: Tensor | Step) -> Target:
        """The matrix units are tried when a product first could use them, so a float32 model never waits for that."""
        if isinstance(subject, Tensor):
            self._settle_units(subject)
        return self.target

    def _settle_units(self, subject: Tensor | Schedule) -> None:
        if self._units.settle(subject, self.target):
            self.target = dataclasses.replace(self.target, features=self._units.features())

    def compile(self, schedule: Schedule) -> Program:
        """If the driver is able to, it compiles each shader while the later ones are still being written."""
        self._settle_units(schedule)
        start, started = self.driver.start_compiling, self._started
        return compile_schedule(schedule, self.target, self, start and (lambda shader: started.append(start(shader))))

    def load_program(self, program: Program) -> ComputeExecutable:
        trial = self.target.tuning.trial
        on_profile = None if trial is None else functools.partial(self._autotuner.record, trial, program.choices)
        try:
            return ComputeExecutable(program, self.driver, self.pool, self.limits, on_profile)
        finally:
            self._started.clear()

    def call(self, function: Callable[[], _Result]) -> _Result:
        Worker.refuse_fork()
        return self.driver.call(function)

    def adopt(self, value: object, dtype: DType, shape: Sequence[int | None] | None) -> DeviceTensor | None:
        imported = self.driver.import_from(value, dtype, (None,) if shape is None else shape)
        return None if imported is None else BufferTensor(self.driver, *imported, dtype, Format.wide(dtype))

    def write(self, tensor: DeviceTensor, target: object) -> None:
        form = Format.wide(tensor.dtype)
        if not lies_as(wanted := tensor, _program.Transfer(0, tensor.dtype, (), form), self.driver):
            array = tensor.numpy()
            wanted = self.pool.tensor(array.shape, array.dtype, form)
            self.driver.submit(Job(uploads=[Transfer(wanted.buffer, array, form.dtype)]))
        self.driver.export_to(target, wanted.buffer, tensor.dtype, tensor.shape)

    def tune(self, rank: int) -> None:
        self.target = dataclasses.replace(self.target, tuning=self._autotuner.tuning(rank))

    def describe(self) -> dict[str, Any]:
        live = {f"live_{kind}s": count for kind, count in self.driver.live.items()}
        return {
            **super().describe(),
            "matrix_units": self._units.describe(),
            **live,
            "programs_compiled": self.driver.compiled,
        }

    def memory(self) -> tuple[int, int]:
        return self.pool.held, self.pool.peak

    def close(self) -> None:
        self._started.clear()
        self.pool.close()
        self.driver.post(self.driver.trim)
