"""Runs a session on a device that computes nothing, and notes what it was asked to do.

The tensors have no data. So whatever reads one on the host, to find a shape or to take a branch, cannot be exported.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from glinfer import InferenceSession
from glinfer.backend import Backend, DeviceInfo, DeviceTensor, Executable, Schedule
from glinfer.dtypes import Array, DType
from glinfer.errors import GlinferError, UnsupportedError
from glinfer.hooks import hookimpl
from glinfer_webgl_compat._compile.description import Description
from glinfer_webgl_compat._compile.device import FragmentDevice
from glinfer_webgl_compat._compile.settings import Capabilities, Options
from glinfer_webgl_compat._export.interface import input_types

_BACKEND = "export"


@dataclass(frozen=True)
class Call:
    """One run of a plan."""

    schedule: Schedule
    description: Description
    symbols: tuple[int, ...]
    inputs: tuple[Array | DeviceTensor, ...]
    outputs: tuple[Placeholder, ...]


@dataclass(frozen=True)
class RangeCheck:
    tensor: Placeholder
    label: str
    low: int
    high: int


@dataclass
class Recording:
    """An output is a Placeholder, or else is constant."""

    inputs: dict[str, Placeholder] = field(default_factory=dict)
    actions: list[Call | RangeCheck] = field(default_factory=list)
    outputs: dict[str, DeviceTensor] = field(default_factory=dict)


class Placeholder(DeviceTensor):
    """A tensor whose data only the browser will have."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, recorder: _Recorder) -> None:
        self.shape, self.dtype, self.device, self._recorder = shape, dtype, recorder.info, recorder

    def numpy(self) -> Array:
        if self._recorder.surveying:
            return np.ones(self.shape, self.dtype)
        raise UnsupportedError("a shape, a branch or a loop's length depends on the data, and an export's are fixed")

    def defer_range_check(self, label: str, low: int, high: int) -> bool:
        self._recorder.recording.actions.append(RangeCheck(self, label, low, high))
        return True


class _RecordedPlan(Executable):
    def __init__(self, schedule: Schedule, recorder: _Recorder) -> None:
        self._schedule, self._recorder = schedule, recorder
        self._description = None if recorder.surveying else recorder.compile(schedule)

    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], keep: Sequence[bool]) -> list[Any]:
        outputs = [
            Placeholder(tuple(self._schedule.guards.evaluator(output.shape)(*symbols)), output.dtype, self._recorder)
            for output in self._schedule.outputs
        ]
        if self._description is not None:
            call = Call(self._schedule, self._description, symbols, tuple(inputs), tuple(outputs))
            self._recorder.recording.actions.append(call)
        return outputs


class _Recorder(FragmentDevice):
    """While it is `surveying`, its tensors pretend to hold ones, so that a run goes on past the nodes on the host."""

    def __init__(self, target: str, capabilities: Capabilities, *, surveying: bool) -> None:
        super().__init__(DeviceInfo(target, 0, "a browser", "integrated"), capabilities, Options())
        self.surveying, self.recording = surveying, Recording()

    def load(self, schedule: Schedule) -> Executable:
        return _RecordedPlan(schedule, self)

    @contextlib.contextmanager
    def session(self, model: Path) -> Iterator[InferenceSession]:
        plugin = _Plugin(Backend(_BACKEND, lambda: [self.info], lambda _: self, priority=None))
        with InferenceSession(model, _BACKEND, host_fallback=self.surveying, plugins=[plugin]) as session:
            yield session

    def record(self, session: InferenceSession, shapes: Mapping[str, tuple[int, ...]]) -> Recording:
        inputs = {name: Placeholder(*kind, self) for name, kind in input_types(session, shapes).items()}
        names = [output.name for output in session.get_outputs()]
        self.recording.inputs = inputs
        self.recording.outputs = dict(zip(names, session.run(names, inputs, keep_on_device=names), strict=True))
        return self.recording


@dataclass(frozen=True)
class _Plugin:
    backend: Backend

    @hookimpl
    def glinfer_backends(self) -> list[Backend]:
        return [self.backend]


def record(model: Path, target: str, capabilities: Capabilities, shapes: Mapping[str, tuple[int, ...]]) -> Recording:
    """What a run with inputs of these shapes does, on a device of these capabilities."""
    recorder = _Recorder(target, capabilities, surveying=False)
    with recorder.session(model) as session:
        try:
            return recorder.record(session, shapes)
        except UnsupportedError as error:
            reasons = _host_nodes(model, _Recorder(target, capabilities, surveying=True), shapes)
            listed = "; ".join(f"{node} ({reason})" for node, reason in reasons.items())
            cause = f"these nodes need the host: {listed}" if listed else error
            raise UnsupportedError(f"the model cannot be exported to {target}: {cause}") from error


def _host_nodes(model: Path, surveyor: _Recorder, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    def unless_warning(entry: logging.LogRecord) -> bool:
        return entry.levelno != logging.WARNING

    log = logging.getLogger("glinfer")
    with contextlib.ExitStack() as stack:
        log.addFilter(unless_warning)  # or the session would name each node as well
        stack.callback(log.removeFilter, unless_warning)
        session = stack.enter_context(surveyor.session(model))
        with contextlib.suppress(GlinferError):  # made-up data may not get to the end
            surveyor.record(session, shapes)
        return session.host_nodes
