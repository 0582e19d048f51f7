"""A Program, loaded and bound. A warm run uploads, replays one list of dispatches, and reads back."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.backend import DeviceTensor, ProgramExecutable
from glinfer.codegen import comment_text
from glinfer.dtypes import Array
from glinfer.errors import BackendError
from glinfer.program import evaluator
from glinfer_wgpu_gl import _program
from glinfer_wgpu_gl._program import VERSION, Program, Weight, name_of
from glinfer_wgpu_gl._runtime.driver import CompileError, Copy, Dispatch, Driver, Job, Range, Resource, Transfer
from glinfer_wgpu_gl._runtime.growth import InPlaceGrowth
from glinfer_wgpu_gl._runtime.memory import BufferTensor, Memory, empty_in_order, lies_as, row_major
from glinfer_wgpu_gl._runtime.splitting import Splitter
from glinfer_wgpu_gl._target import Limits

_BINDINGS_KEPT = 1024
#: The inputs and outputs of a run that lie in device tensors' own buffers, and so are not copied.
_Placed = dict[int, Resource]


@dataclass
class _Replay:
    """The driver's dispatches for one choice of the symbols' values."""

    symbols: tuple[int, ...]
    generation: int
    groups: tuple[int, ...]  # as `Splitter.groups` gives them
    dispatches: list[Dispatch]
    owners: list[tuple[int, int]]  # for each, the Program's dispatch that it is part of, and its block of uniforms
    is_whole: bool
    series: object


class ComputeExecutable(ProgramExecutable):
    """`on_profile` is told each step's seconds whenever they are measured."""

    def __init__(
        self,
        program: Program,
        driver: Driver,
        memory: Memory,
        limits: Limits,
        on_profile: Callable[[Mapping[int, float]], None] | None = None,
    ) -> None:
        driver.check_alive()
        if (program.version, program.dialect) != (
            VERSION,
            driver.dialect,
        ) or program.piece_bytes > limits.binding_bytes:
            raise BackendError(f"the program was compiled for another device than {driver.info.name}")
        self.program, self._driver, self._memory, self._on_profile = program, driver, memory, on_profile
        writable = [zip(d.bindings, program.shaders[d.shader].writable, strict=True) for d in program.dispatches]
        self._written = {tensor for bindings in writable for (tensor, _), is_written in bindings if is_written}
        edge = {transfer.tensor for transfer in program.inputs + program.outputs}
        self._at_the_edge = [[x for x, _ in dispatch.bindings if x in edge] for dispatch in program.dispatches]
        self._growth = InPlaceGrowth(program, driver)
        self._weights: dict[int, Resource] = {}
        with self._blaming_the_largest():
            self._pipelines = self._compile_and_upload()
        self._scratch_at, self._splitter = evaluator(program.scratch), Splitter(program.dispatches, limits)
        self._shapes_at = evaluator(size for output in program.outputs for size in output.shape)
        self._shape_spans = list(itertools.pairwise([0, *itertools.accumulate(len(y.shape) for y in program.outputs)]))
        self._uniforms: Resource | None = None
        self._bound: dict[tuple[Any, ...], Any] = {}
        self._replay: _Replay | None = None
        self._shapes: tuple[object, list[tuple[int, ...]]] = None, []
        self._latest: tuple[object, list[Dispatch], object] = None, [], None

    def run(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor], keep: Sequence[bool]) -> list[Any]:
        shapes = self._output_shapes(symbols)
        grown = self._growth.in_place(inputs, shapes, keep)
        if grown and (results := self._run(symbols, inputs, shapes, keep, grown)) is not None:
            return results
        return self._run(symbols, inputs, shapes, keep, {}) or []

    def _run(
        self,
        symbols: tuple[int, ...],
        inputs: Sequence[Array | DeviceTensor],
        shapes: Sequence[tuple[int, ...]],
        keep: Sequence[bool],
        grown: Mapping[int, BufferTensor],
    ) -> list[Any] | None:
        """`grown` has the outputs that share their inputs' buffers. Returns None if it turns out that they may not."""
        replay, outputs = self._prepare((*symbols, int(not grown))), self.program.outputs
        job, placed = self._job_for(inputs)
        placed |= {outputs[position].tensor: tensor.buffer for position, tensor in grown.items()}
        made: dict[int, Any] = {}
        for position in [position for position in range(len(outputs)) if position not in grown]:
            output, shape = outputs[position], shapes[position]
            if not keep[position]:
                made[position] = empty_in_order(shape, output.dtype, output.leading_axis)
                self._lend(output, shape, job, placed)
                continue
            make = self._memory.growing_tensor if position in self._growth.outputs else self._memory.tensor
            made[position] = make(shape, output.dtype, output.format, output.leading_axis)
            if output.tensor in self._written:
                placed.setdefault(output.tensor, made[position].buffer)
        for position, result in made.items():
            buffer, form = self._buffer(outputs[position].tensor, placed), outputs[position].format
            if not keep[position]:
                job.downloads += [Transfer(buffer, result, form.dtype)] * bool(result.size)
            elif buffer is not result.buffer and 0 not in result.shape:
                job.copies.append(Copy(buffer.handle, result.buffer.handle, form.nbytes(math.prod(result.shape))))
        flags = self._growth.flags(symbols) if grown else {}
        job.downloads += [Transfer(self._buffer(tensor, placed), array, array.dtype) for tensor, array in flags.items()]
        job.dispatches, series = self._rebound(replay, placed)
        job.series = None if job.copies else series
        self._driver.submit(job)
        if not all(array.all() for array in flags.values()):
            return None
        made = {n: result if keep[n] else row_major(result, outputs[n].leading_axis) for n, result in made.items()}
        return list(map({**grown, **made}.get, range(len(outputs))))

    def _output_shapes(self, symbols: tuple[int, ...]) -> list[tuple[int, ...]]:
        if self._shapes[0] != symbols:
            sizes = self._shapes_at(*symbols)
            self._shapes = symbols, [sizes[start:end] for start, end in self._shape_spans]
        return self._shapes[1]

    def step_seconds(self, symbols: tuple[int, ...], inputs: Sequence[Array | DeviceTensor]) -> dict[int, float]:
        replay = self._prepare((*symbols, 1))
        job, placed = self._job_for(inputs)
        for output, shape in zip(self.program.outputs, self._output_shapes(symbols), strict=True):
            self._lend(output, shape, job, placed)
        self._driver.submit(job)
        seconds = dict.fromkeys(range(len(self.program.origins)), 0.0)
        for (owner, _), duration in zip(
            replay.owners, self._driver.time(self._rebound(replay, placed)[0]), strict=True
        ):
            seconds[self.program.dispatches[owner].step] += duration
        if self._on_profile is not None:
            self._on_profile(seconds)
        return seconds

    def step_sources(self) -> list[tuple[int, str, str]]:
        program, sources = self.program, []
        ran = None if self._replay is None else {owner for owner, _ in self._replay.owners}
        for dispatch in (d for n, d in enumerate(program.dispatches) if ran is None or n in ran):
            # The heading is left out of what is compiled, so that equal layers share a shader.
            heading = "".join(f"// {comment_text(node)}\n" for node in program.origins[dispatch.step])
            text = heading + program.shaders[dispatch.shader].source
            sources.append((dispatch.step, "wgsl" if program.dialect == "wgsl" else "comp", text))
        return sources

    def close(self) -> None:
        self._weights, self._pipelines, self._bound, self._uniforms, self._replay = {}, [], {}, None, None
        self._latest = None, [], None

    @contextlib.contextmanager
    def _blaming_the_largest(self) -> Iterator[None]:
        """Add to an error about memory the node that needs the most, since no one node is at fault."""
        try:
            yield
        except BackendError as error:
            if self.program.largest and type(error) is BackendError and not isinstance(error.__cause__, CompileError):
                error.args = (f"{error}; {self.program.largest} needs the most",)
            raise

    def _compile_and_upload(self) -> list[Resource]:
        """Compile the shaders, and upload the weights meanwhile. Gives each dispatch's pipeline."""
        program = self.program
        weights = {tensor: home for tensor, home in enumerate(program.tensors) if isinstance(home, Weight)}
        self._memory.check_room([n if isinstance(n, int) else 0 for n in program.scratch], list(weights.values()))
        buffers = self._memory.weights(list(weights.values()))

        def upload() -> None:
            self._weights = dict(zip(weights, buffers(), strict=True))

        try:
            pipelines = self._driver.programs(program.shaders, upload)
        except CompileError as error:
            step = next(d.step for d in program.dispatches if program.shaders[d.shader].source == error.source)
            raise BackendError(f"{name_of(program.origins[step])}: {error}") from error
        return [pipelines[dispatch.shader] for dispatch in program.dispatches]

    def _buffer(self, tensor: int, placed: _Placed) -> Resource:
        home = self.program.tensors[tensor]
        return placed.get(tensor) or (self._memory.scratch[home] if isinstance(home, int) else self._weights[tensor])

    def _job_for(self, inputs: Sequence[Array | DeviceTensor]) -> tuple[Job, _Placed]:
        job, placed = Job(), {}
        for wanted, value in zip(self.program.inputs, inputs, strict=True):
            if lies_as(value, wanted, self._driver):
                placed[wanted.tensor] = value.buffer
                continue
            self._lend(wanted, value.shape, job, placed)
            if (array := np.asarray(value)).size:
                array = np.moveaxis(array, wanted.leading_axis, 0) if wanted.leading_axis else array
                job.uploads.append(Transfer(self._buffer(wanted.tensor, placed), array, wanted.format.dtype))
        return job, placed

    def _lend(self, edge: _program.Transfer, shape: tuple[int, ...], job: Job, placed: _Placed) -> None:
        """Give a cache that comes from the host, or goes there, a buffer for one job."""
        if edge.tensor in self._growth.tensors and edge.tensor not in placed:
            job.borrowed.append(tensor := self._memory.tensor(shape, edge.dtype, edge.format))
            placed[edge.tensor] = tensor.buffer

    def _rebound(self, replay: _Replay, placed: _Placed) -> tuple[list[Dispatch], object]:
        """The dispatches, with those that touch a device tensor bound to its own buffer, and their series."""
        if not placed:
            return replay.dispatches, replay.series
        identity = replay.series, [(tensor, buffer.serial) for tensor, buffer in placed.items()]
        if self._latest[0] == identity:  # as at each token of a decoder, whose cache stays where it is
            return self._latest[1:]
        if len(self._bound) > _BINDINGS_KEPT + 2 * len(replay.dispatches):
            self._bound.clear()
        dispatches = replay.dispatches.copy()
        for position, (owner, block) in enumerate(replay.owners):
            if touched := self._at_the_edge[owner]:
                key = (owner, block, *[placed[x].serial if x in placed else None for x in touched])
                bound = self._bound.get(key) or self._bind(key, placed)
                dispatches[position] = Dispatch(self._pipelines[owner], bound, *dispatches[position][2:])
        self._latest = identity, dispatches, object()
        return self._latest[1:]

    def _prepare(self, symbols: tuple[int, ...]) -> _Replay:
        """Size the scratch buffers, the uniforms and the dispatches for a run, unless the last run had these sizes."""
        self._driver.check_alive()
        old = self._replay
        if old is not None and old.symbols == symbols and old.generation == self._memory.generation:
            return old
        self._replay = None
        splitter = self._splitter
        groups = splitter.groups(*symbols)
        is_whole, series = splitter.is_whole(symbols, groups), object()
        with self._blaming_the_largest():
            self._memory.reserve(self._scratch_at(*symbols))
            if old is None or old.generation != self._memory.generation:
                old = None
                self._bound.clear()
            if old is not None and old.is_whole and is_whole and _same_variants(old.groups, groups):
                self._write_uniforms(splitter.uniforms(symbols, groups))  # as at each token of a decoder
                dispatches, owners = old.dispatches, old.owners
                if old.groups == groups:
                    series = old.series
                else:
                    counts = (groups[splitter.counted_at[owner]] for owner, _ in owners)
                    dispatches = [d if d.x == x else d._replace(x=x) for d, x in zip(dispatches, counts, strict=True)]
            else:
                dispatches, owners = self._dispatches(symbols, groups)
        self._replay = _Replay(symbols, self._memory.generation, groups, dispatches, owners, is_whole, series)
        return self._replay

    def _dispatches(
        self, symbols: tuple[int, ...], groups: Sequence[int]
    ) -> tuple[list[Dispatch], list[tuple[int, int]]]:
        parts, table = self._splitter.split(symbols, groups)
        self._write_uniforms(table)

        def bound(key: tuple[int, int]) -> Any:
            is_left_to_the_run = not self._growth.tensors.isdisjoint(self._at_the_edge[key[0]])
            return None if is_left_to_the_run else self._bound.get(key) or self._bind(key, {})

        dispatches = [Dispatch(self._pipelines[part.dispatch], bound(part[:2]), *part[2:]) for part in parts]
        return dispatches, [part[:2] for part in parts]

    def _write_uniforms(self, table: Array) -> None:
        if self._uniforms is None or self._uniforms.nbytes < table.nbytes:
            self._uniforms = self._memory.allocate(table.nbytes)
            self._bound.clear()
        self._driver.write(self._uniforms, table)

    def _bind(self, key: tuple[Any, ...], placed: _Placed) -> Any:
        """Bind a dispatch's buffers. `key` is the dispatch, its block of uniforms, and any device tensors' serials."""
        assert self._uniforms is not None
        owner, block = key[:2]
        block_bytes, piece_bytes = self._splitter.block_bytes, self.program.piece_bytes
        storage = []
        for tensor, piece in self.program.dispatches[owner].bindings:
            buffer, offset = self._buffer(tensor, placed), piece * piece_bytes
            storage.append(Range(buffer, offset, min(buffer.nbytes - offset, piece_bytes)))
        uniforms = Range(self._uniforms, block * block_bytes, block_bytes)
        bound = self._bound[key] = self._driver.bind(self._pipelines[owner], uniforms, storage)
        return bound


def _same_variants(groups: Sequence[int], others: Sequence[int]) -> bool:
    return groups == others or list(map(bool, groups)) == list(map(bool, others))
