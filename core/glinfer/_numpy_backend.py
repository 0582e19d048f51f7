"""The `numpy` backend: it interprets the same fused steps that a GPU backend compiles."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glinfer.backend import Backend, Device, DeviceInfo, DeviceTensor, Executable, Kernel, Schedule, Step, choose_device
from glinfer.dtypes import Array
from glinfer.hooks import hookimpl
from glinfer.ir import Map, Primitive, Reduce, Size, Sym, Tensor, variables
from glinfer.ir.interpret import Interpreter

_INFO = DeviceInfo("numpy", 0, "NumPy on the CPU", "host", f"NumPy {np.__version__}")


class HostTensor(DeviceTensor):
    """A DeviceTensor of an array that nothing else holds."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def numpy(self) -> Array:
        return self._array.copy()


class _Program(Executable):
    def __init__(self, schedule: Schedule, device: Device) -> None:
        self._schedule = schedule
        self._constants = {x: Interpreter().evaluate(x) for x in schedule.constants}
        self._launches = [step.build(device) for step in schedule.steps]
        self._sizes: dict[Any, Any] = {}
        self._seconds = [0.0] * len(schedule.steps)
        self._dying: dict[int, list[Tensor]] = {}
        for tensor, (_, last) in schedule.lifetimes().items():
            self._dying.setdefault(last, []).append(tensor)

    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], keep: Sequence[bool]) -> list[Any]:
        def size(n: Size) -> int:
            if not isinstance(n, Sym):
                return n
            if n.key not in self._sizes:
                self._sizes[n.key] = self._schedule.guards.evaluator([n])
            return int(self._sizes[n.key](*symbols)[0])

        values = Interpreter(size)
        values.arrays = self._constants | dict(zip(self._schedule.inputs, map(np.asarray, inputs), strict=True))
        for position, (step, launch) in enumerate(zip(self._schedule.steps, self._launches, strict=True)):
            start = time.perf_counter()
            values.arrays[step.output] = launch(values)
            self._seconds[position] = time.perf_counter() - start
            for tensor in self._dying.get(position, ()):
                del values.arrays[tensor]
        with np.errstate(all="ignore"):
            arrays = [
                values.arrays[output.tensor].astype(output.dtype, order="C").reshape([size(n) for n in output.shape])
                for output in self._schedule.outputs
            ]
        return [HostTensor(array) if kept else array for array, kept in zip(arrays, keep, strict=True)]

    def profile(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> list[tuple[Step, float]]:
        self.run(symbols, inputs, [False] * len(self._schedule.outputs))
        return list(zip(self._schedule.steps, self._seconds, strict=True))


class _Device(Device):
    info = _INFO
    max_step_inputs = 32

    def load(self, schedule: Schedule) -> Executable:
        return _Program(schedule, self)


def _build(step: Step, device: Device) -> Any:
    shape, axes = step.output.shape, variables(step.output.shape)
    dtype = step.output.dtype if step.value is None else step.value.dtype
    plain = Tensor(shape, dtype, Primitive())
    epilogue = Map(axes, step.result(axes, plain[axes]))

    def launch(values: Interpreter) -> Array:
        scratch = Interpreter(values.size)
        scratch.arrays = {x: values.arrays[x] for x in step.inputs}
        operands = {operand: scratch.run(fused, operand.shape) for operand, fused in step.operands.items()}
        scratch.arrays |= operands
        scratch.arrays[plain] = scratch.run(step.primitive, shape)
        return scratch.run(epilogue, shape)

    return launch


def _has_numpy_form(tensor: Tensor, device: Device) -> bool:
    return isinstance(tensor.source, Map | Reduce) or type(tensor.source).evaluate is not Primitive.evaluate


def _open(options: Mapping[str, Any]) -> Device:
    choose_device([_INFO], options.get("device"))
    return _Device()


@hookimpl
def glinfer_backends() -> list[Backend]:
    return [Backend("numpy", lambda: [_INFO], _open)]


@hookimpl
def glinfer_kernels() -> list[Kernel]:
    return [Kernel("numpy", Primitive, ("numpy",), build=_build, applies=_has_numpy_form, priority=-1)]
