"""One session's use of a compute driver."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from glinfer import dtypes, ir
from glinfer.backend import Device, DeviceTensor, DiskCache, Executable, Schedule, Worker
from glinfer.dtypes import DType
from glinfer.ir import Constant, Expr, Map, Reduce, Tensor
from glinfer_wgpu_gl._compile.linking import pieces
from glinfer_wgpu_gl._compile.storage import Format
from glinfer_wgpu_gl._runtime.autotuning import Autotuner
from glinfer_wgpu_gl._runtime.driver import Driver, Job, Transfer
from glinfer_wgpu_gl._runtime.executable import ComputeExecutable
from glinfer_wgpu_gl._runtime.memory import BufferTensor, Memory
from glinfer_wgpu_gl._target import Target

_Result = TypeVar("_Result")
#: The index of a device that the caller brought. It differs from those of ours, with which it shares no memory.
CALLERS_INDEX = -1


class ComputeDevice(Device):
    def __init__(self, driver: Driver, options: Mapping[str, Any]) -> None:
        self.driver, self.info = driver, driver.info
        self.limits = driver.limits.lowered(options.get("limits") or {})
        self.autotuner = Autotuner(self.info)
        self.target = Target(
            driver.dialect, self.limits, options.get("precision") == "float16", self.autotuner.tuning()
        )
        self.max_step_inputs = self.limits.bindings - 1
        self.pool = Memory(driver, self.limits)

    def inputs_taken(self, tensor: Tensor) -> int:
        source = tensor.source
        if isinstance(source, Map) and source.body.op in ("load", "where") and not tensor.pinned:
            return 1  # a view, which may be far larger than the memory behind it
        form = Format.narrow(source.dtype) if isinstance(source, Constant) else Format.wide(tensor.dtype)
        return math.ceil(ir.hint(tensor.size) * form.bits / 8 / self.target.piece_bytes) or 1

    def refusal(self, tensor: Tensor) -> str | None:
        source = tensor.source
        nodes: Sequence[Expr] = ir.walk(source.body) if isinstance(source, Map | Reduce) else ()
        types = {tensor.dtype, *(x.dtype for x in source.operands), *(node.dtype for node in nodes)}
        if dtypes.FLOAT64 in types:
            return "shaders have no float64"
        return next((f"shaders have no {t}" for t in types if dtypes.compute_type(t).kind not in "biuf"), None)

    def load(self, schedule: Schedule) -> Executable:
        self.driver.check_alive()
        return ComputeExecutable(schedule, self)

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
        self.target = dataclasses.replace(self.target, tuning=self.autotuner.tuning(rank))

    def _takes_inlays(self, whole: Tensor) -> bool:
        return pieces(whole, Format.wide(whole.dtype), self.target) == 1

    def _plans_on_disk(self) -> DiskCache | None:
        if self.target.tuning.trial is not None:
            return None
        return DiskCache(dataclasses.replace(self.info, driver=f"{self.info.driver} {self.target}"), "plans")

    def describe(self) -> dict[str, Any]:
        live = {f"live_{kind}s": count for kind, count in self.driver.live.items()}
        return {**dataclasses.asdict(self.limits), **live, "programs_compiled": self.driver.compiled}

    def memory(self) -> tuple[int, int]:
        return self.pool.held, self.pool.peak

    def close(self) -> None:
        self.pool.close()
        self.driver.post(self.driver.trim)
