"""A schedule, compiled and bound. A warm run uploads, replays one list of dispatches, and reads back."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from glinfer import ir
from glinfer.backend import DeviceTensor, Executable, Schedule, Step
from glinfer.codegen import comment_text
from glinfer.dtypes import Array
from glinfer.errors import BackendError
from glinfer.ir import Constant, Tensor
from glinfer_wgpu_gl._compile.assembly import Assembly, assemble, name_of, slots_of
from glinfer_wgpu_gl._compile.storage import Format
from glinfer_wgpu_gl._program import ShaderCode
from glinfer_wgpu_gl._runtime.driver import CompileError, Copy, Dispatch, Job, Range, Resource, Transfer
from glinfer_wgpu_gl._runtime.memory import BufferTensor
from glinfer_wgpu_gl._runtime.splitting import Cutter

if TYPE_CHECKING:
    from glinfer_wgpu_gl._runtime.device import ComputeDevice

_BINDINGS_KEPT = 1024
#: The inputs and outputs of a run that lie in device tensors' own buffers, and so are not copied.
_Placed = dict[Tensor, Resource]


@dataclass
class _Replay:
    """What depends on the symbols' values."""

    symbols: tuple[int, ...]
    generation: int
    dispatches: list[Dispatch]
    owners: list[tuple[int, int]]  # the step of each dispatch, and its block of uniforms
    output_shapes: list[tuple[int, ...]]
    is_uncut: bool
    series: object = field(default_factory=object)


class ComputeExecutable(Executable):
    def __init__(self, schedule: Schedule, device: "ComputeDevice") -> None:
        self._schedule, self._driver, self._memory = schedule, device.driver, device.pool
        self._autotuner, self._trial = device.autotuner, device.target.tuning.trial
        settings = repr((device.info.backend, device.target))
        if settings not in schedule._memo:
            schedule._memo[settings] = assemble(schedule, device)
        assembly: Assembly = schedule._memo[settings]
        self.launches, self._modules, self._sources = assembly.launches, assembly.modules, assembly.sources
        self._formats = formats = assembly.formats
        self._groups, self._slots = assembly.groups, slots_of(assembly.groups)
        self._piece_bytes = device.target.piece_bytes
        self._written = {schedule._home_of(step.output) for step in schedule.steps}
        edge = {*schedule.inputs, *(output.tensor for output in schedule.outputs)}
        self._at_the_edge = [[b.tensor for b in module.bindings if b.tensor in edge] for module in self._modules]
        self._weights: dict[Tensor, Resource] = {}
        with self._blaming_the_largest():
            self._programs = self._compile_and_upload()
        evaluator = schedule.guards.evaluator
        self._counts = [[(formats[x], x.size) for x in _largest(group, formats)] for group in self._groups]
        self._sizes_at = evaluator(size for group in self._counts for _, size in group)
        self._cutter = Cutter(assembly, schedule.guards, device.limits)
        self._shapes_at = evaluator(size for output in schedule.outputs for size in output.shape)
        self._shape_spans = list(itertools.pairwise([0, *itertools.accumulate(len(o.shape) for o in schedule.outputs)]))
        self._uniforms: Resource | None = None
        self._bound: dict[tuple[Any, ...], Any] = {}
        self._replay: _Replay | None = None

    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], keep: Sequence[bool]) -> list[Any]:
        replay = self._prepare(symbols)
        job, placed = self._job_for(inputs)
        outputs = list(zip(self._schedule.outputs, replay.output_shapes, keep, strict=True))
        results: list[Any] = []
        for output, shape, kept in outputs:
            if kept:
                nbytes = self._formats[output.tensor].nbytes(math.prod(shape))
                results.append(self._memory.tensor(shape, output.dtype, nbytes))
                if output.tensor in self._written:
                    placed.setdefault(output.tensor, results[-1].buffer)
            else:
                results.append(np.empty(shape, output.dtype))
        for (output, shape, kept), result in zip(outputs, results, strict=True):
            buffer, form = self._buffer(output.tensor, placed), self._formats[output.tensor]
            if not kept:
                job.downloads.append(Transfer(buffer, result, form.dtype))
            elif buffer is not result.buffer:
                job.copies.append(Copy(buffer.handle, result.buffer.handle, form.nbytes(math.prod(shape))))
        job.dispatches = self._rebound(replay, placed)
        if job.dispatches is replay.dispatches and not job.copies:
            job.series = replay.series
        self._driver.submit(job)
        return results

    def profile(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> list[tuple[Step, float]]:
        replay = self._prepare(symbols)
        job, placed = self._job_for(inputs)
        self._driver.submit(job)
        seconds = [0.0] * len(self.launches)
        for (owner, _), duration in zip(replay.owners, self._driver.time(self._rebound(replay, placed)), strict=True):
            seconds[owner] += duration
        timed = list(zip(self._schedule.steps, seconds, strict=True))
        if self._trial is not None:
            reading = {x: seconds for step, seconds in timed for x in step.inputs}
            times: dict[Any, list[float]] = {}
            for step, time in timed:
                if tiling := getattr(step.primitive, "tiling", None):
                    choice = step.primitive.problem.key, astuple(tiling)
                    times.setdefault(choice, []).append(time + (reading[step.output] if tiling.split_k > 1 else 0))
            self._autotuner.record(self._trial, {choice: sum(t) / len(t) for choice, t in times.items()})
        return timed

    def sources(self) -> list[tuple[Step, str, str]]:
        # The heading is left out of what is compiled, so that equal layers share a program.
        return [
            (
                step,
                "wgsl" if self._driver.dialect == "wgsl" else "comp",
                "".join(f"// {comment_text(n)}\n" for n in step.origin) + source,
            )
            for step, source in zip(self._schedule.steps, self._sources, strict=True)
        ]

    def close(self) -> None:
        self._weights, self._programs, self._bound, self._uniforms, self._replay = {}, [], {}, None, None

    @contextlib.contextmanager
    def _blaming_the_largest(self) -> Iterator[None]:
        """No one node is at fault for a lack of memory, so name the one that needs the most."""
        try:
            yield
        except BackendError as error:
            if self._schedule.steps and type(error) is BackendError and not isinstance(error.__cause__, CompileError):
                step = max(self._schedule.steps, key=lambda s: sum(ir.hint(x.size) for x in (s.output, *s.inputs)))
                error.args = (f"{error}; {name_of(step)} needs the most",)
            raise

    def _compile_and_upload(self) -> list[Resource]:
        formats = self._formats
        weights = {x: x.source for x in self._schedule.constants if isinstance(x.source, Constant)}
        scratch = [formats[group[0]].nbytes(ir.hint(group[0].size)) for group in self._groups]
        wanted = [(constant, formats[x]) for x, constant in weights.items()]
        self._memory.check_room(scratch, wanted)
        buffers = self._memory.weights(wanted)

        def upload() -> None:
            self._weights = dict(zip(weights, buffers(), strict=True))

        try:
            pairs = zip(self._sources, self._modules, strict=True)
            shaders = [ShaderCode(text, tuple(b.writable for b in module.bindings)) for text, module in pairs]
            return self._driver.programs(shaders, upload)
        except CompileError as error:
            failed = self._sources.index(error.source)
            raise BackendError(f"{name_of(self._schedule.steps[failed])}: {error}") from error

    def _buffer(self, tensor: Tensor, placed: _Placed) -> Resource:
        return placed.get(tensor) or self._weights.get(tensor) or self._memory.scratch[self._slots[tensor]]

    def _job_for(self, inputs: Sequence[Array | DeviceTensor]) -> tuple[Job, _Placed]:
        job, placed = Job(), {}
        for tensor, value in zip(self._schedule.inputs, inputs, strict=True):
            if isinstance(value, BufferTensor) and value.driver is self._driver:
                placed[tensor] = value.buffer
            else:
                job.uploads.append(Transfer(self._buffer(tensor, {}), np.asarray(value), self._formats[tensor].dtype))
        return job, placed

    def _rebound(self, replay: _Replay, placed: _Placed) -> list[Dispatch]:
        """The dispatches, with those that touch a device tensor bound to its own buffer."""
        if not placed:
            return replay.dispatches
        if len(self._bound) > _BINDINGS_KEPT + 2 * len(replay.dispatches):
            self._bound.clear()
        dispatches = replay.dispatches.copy()
        for position, (owner, block) in enumerate(replay.owners):
            if touched := self._at_the_edge[owner]:
                key = (owner, block, *[placed[x].serial if x in placed else None for x in touched])
                bound = self._bound.get(key) or self._bind(key, placed)
                dispatches[position] = Dispatch(self._programs[owner], bound, *dispatches[position][2:])
        return dispatches

    def _prepare(self, symbols: tuple[int, ...]) -> _Replay:
        self._driver.check_alive()
        old = self._replay
        if old is not None and old.symbols == symbols and old.generation == self._memory.generation:
            return old
        self._replay = None
        counts, groups = iter(self._sizes_at(*symbols)), self._cutter.uncut(symbols)
        with self._blaming_the_largest():
            self._memory.reserve([max([form.nbytes(next(counts)) for form, _ in group]) for group in self._counts])
            if old is None or old.generation != self._memory.generation:
                old = None
                self._bound.clear()
            if old is not None and old.is_uncut and groups is not None:  # as at each token of a decoder
                self._write_uniforms(self._cutter.uniforms(symbols))
                dispatches = [d if d.x == x else d._replace(x=x) for d, x in zip(old.dispatches, groups, strict=True)]
                owners = old.owners
            else:
                dispatches, owners = self._dispatches(symbols)
        sizes = self._shapes_at(*symbols)
        shapes = [sizes[start:end] for start, end in self._shape_spans]
        self._replay = _Replay(symbols, self._memory.generation, dispatches, owners, shapes, groups is not None)
        return self._replay

    def _dispatches(self, symbols: tuple[int, ...]) -> tuple[list[Dispatch], list[tuple[int, int]]]:
        cuts, table = self._cutter.cut(symbols)
        self._write_uniforms(table)
        bindings = [self._bound.get(cut[:2]) or self._bind(cut[:2], {}) for cut in cuts]
        dispatches = [Dispatch(self._programs[c.step], bound, *c[2:]) for c, bound in zip(cuts, bindings, strict=True)]
        return dispatches, [cut[:2] for cut in cuts]

    def _write_uniforms(self, table: Array) -> None:
        if self._uniforms is None or self._uniforms.nbytes < table.nbytes:
            self._uniforms = self._memory.allocate(table.nbytes)
            self._bound.clear()
        self._driver.write(self._uniforms, table)

    def _bind(self, key: tuple[Any, ...], placed: _Placed) -> Any:
        """`key` is a step, its block of uniforms, and whatever else tells these bindings from others."""
        assert self._uniforms is not None
        owner, block = key[:2]
        uniforms = Range(self._uniforms, block * self._cutter.block_bytes, self._cutter.block_bytes)
        storage = []
        for binding in self._modules[owner].bindings:
            buffer, offset = self._buffer(binding.tensor, placed), binding.piece * self._piece_bytes
            storage.append(Range(buffer, offset, min(buffer.nbytes - offset, self._piece_bytes)))
        bound = self._bound[key] = self._driver.bind(self._programs[owner], uniforms, storage)
        return bound


def _largest(group: list[Tensor], formats: dict[Tensor, Format]) -> list[Tensor]:
    """The tensors of a group that can decide its size: the first, and one for each symbolic size."""
    symbolic = {(ir.size_key(x.size), formats[x]): x for x in group if isinstance(x.size, ir.Sym)}
    return [*symbolic.values(), *[x for x in group if isinstance(x.size, int)][:1]]
