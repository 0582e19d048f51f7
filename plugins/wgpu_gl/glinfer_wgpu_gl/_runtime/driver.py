"""What a GPU API must provide: buffers, dispatches and transfers. One driver serves all the sessions on a device."""

import collections
import dataclasses
import itertools
import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from glinfer.backend import DeviceInfo, Worker
from glinfer.dtypes import Array, DType
from glinfer.errors import BackendError, DeviceLostError, InputError
from glinfer_wgpu_gl._program import ShaderCode
from glinfer_wgpu_gl._target import Dialect, Features, Limits

_Result = TypeVar("_Result")
_log = logging.getLogger("glinfer")
_serials = itertools.count()
_PROGRAMS_KEPT = 512
#: The index of a device that the caller brought. It differs from those of ours, with which it shares no memory.
CALLERS_INDEX = -1


class Resource:
    """An object of the driver's, which is freed when the last reference to it goes."""

    def __init__(self, driver: "Driver", kind: str, handle: Any, free: Callable[[Any], None], nbytes: int = 0) -> None:
        #: Unlike a handle, the serial is never used again.
        self.handle, self.nbytes, self.serial = handle, nbytes, next(_serials)
        driver.live[kind] += 1

        def release() -> None:
            driver.live[kind] -= 1
            if not driver.lost:
                free(handle)

        weakref.finalize(self, driver.post, release).atexit = False


class Range(NamedTuple):
    buffer: Resource
    offset: int
    nbytes: int


class Dispatch(NamedTuple):
    program: Resource
    bound: Any  # from `Driver.bind`
    x: int
    y: int
    after_barrier: bool
    starts_submission: bool


class Copy(NamedTuple):
    source: Any  # a driver's handle
    target: Any
    nbytes: int


class Transfer(NamedTuple):
    """Elements that move between an array and a buffer, in which they have the type `stored`."""

    buffer: Resource
    array: Array
    stored: DType


@dataclass
class Job:
    """The device's work for one run: uploads, dispatches, copies and downloads, in that order."""

    uploads: list[Transfer] = field(default_factory=list)
    dispatches: Sequence[Dispatch] = ()
    copies: list[Copy] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)
    #: A token shared by jobs that have the same dispatches and no copies, so that a driver can record the next ahead.
    series: object = None
    #: What must outlive the job.
    borrowed: list[object] = field(default_factory=list)


class CompileError(BackendError):
    def __init__(self, source: str, log: str) -> None:
        super().__init__(f"the driver could not compile a shader: {' '.join(log.split())[:400]}")
        self.source = source


class Driver(ABC):
    info: DeviceInfo
    limits: Limits
    dialect: Dialect
    features = Features()
    #: If a driver has it, any thread may call it. `compile` takes up that work, if what it returns is still held.
    start_compiling: Callable[[ShaderCode], object] | None = None

    def __init__(self, worker: Worker | None) -> None:
        """`worker` is the device's thread. A driver on the caller's own context or device has none."""
        self.lost = False
        self.live: collections.Counter[str] = collections.Counter()
        self.compiled = 0
        self._worker = worker
        self._postponed: collections.deque[Callable[[], object]] = collections.deque()
        self._programs: collections.OrderedDict[ShaderCode, Resource] = collections.OrderedDict()

    @property
    def has_a_thread(self) -> bool:
        return self._worker is not None

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run a function on the device's thread, and wait for it."""
        if self._worker is not None:
            self.check_alive()  # the thread of a lost device may have ended
            return self._worker.call(function)
        try:
            return function()
        finally:
            while self._postponed:
                self._postponed.popleft()()

    def post(self, function: Callable[[], object]) -> None:
        """Queue a function to run on the device's thread between calls. Any thread may do so."""
        if self._worker is None:
            self._postponed.append(function)
        else:
            self._worker.post(function)

    def trim(self) -> None:
        """Free the driver's caches after a session has closed. On a caller's own device that includes programs."""
        if self._worker is None:
            self._programs.clear()

    def close(self) -> None:
        """Give up the device, on its thread, after a loss or at exit."""
        self.lost = True

    def check_alive(self) -> None:
        if self.lost:
            raise DeviceLostError(f"{self.info.name} was lost, and this session with it: open a new session")

    def programs(self, shaders: Sequence[ShaderCode], meanwhile: Callable[[], None]) -> list[Resource]:
        """The program of each shader. New ones are compiled in parallel, and `meanwhile` runs during the wait."""
        programs = self.call(lambda: {shader: self._programs.get(shader) for shader in shaders})
        missing = [shader for shader, program in programs.items() if program is None]
        if missing:
            _log.info("compiling %d shaders", len(missing))
        made = dict(zip(missing, self.compile(missing, meanwhile), strict=True))
        complete = {shader: program or made[shader] for shader, program in programs.items()}
        self.call(lambda: self._keep(complete))
        return [complete[shader] for shader in shaders]

    def _keep(self, programs: Mapping[ShaderCode, Resource]) -> None:
        for shader, program in programs.items():
            self.compiled += self._programs.pop(shader, None) is None
            self._programs[shader] = program
        while len(self._programs) > _PROGRAMS_KEPT:
            self._programs.popitem(last=False)

    @abstractmethod
    def compile(self, shaders: Sequence[ShaderCode], meanwhile: Callable[[], None]) -> list[Resource]:
        """Unlike the other methods, it is called on any thread. It may hold the device's only briefly, in `call`."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Resource: ...

    @abstractmethod
    def write(self, buffer: Resource, data: Array) -> None:
        """Fill the start of a buffer with a contiguous array of whole words."""

    def upload(self, data: Array) -> Resource:
        """A new buffer that holds a contiguous array of whole words, and is only ever read."""
        buffer = self.allocate(data.nbytes)
        self.write(buffer, data)
        return buffer

    @abstractmethod
    def bind(self, program: Resource, uniforms: Range, storage: Sequence[Range]) -> Any:
        """Prepare the bindings of a dispatch, in whatever form the driver replays fastest."""

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Run a job and wait for it. If the device was lost meanwhile, raise DeviceLostError."""

    @abstractmethod
    def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        """Run dispatches, and give the seconds of each on the device."""

    def import_from(
        self, foreign: object, dtype: DType, shape: Sequence[int | None]
    ) -> tuple[Resource, tuple[int, ...]] | None:
        """Copy one of the caller's buffers or textures. Returns the copy and its shape, or None for anything else."""
        return None

    def export_to(self, foreign: object, buffer: Resource, dtype: DType, shape: tuple[int, ...]) -> None:
        raise InputError(
            f"cannot write into a {type(foreign).__name__}: the session does not share the caller's device"
        )


def check_limits(name: str, limits: Limits) -> Limits:
    """Return a device's limits, or raise a BackendError if one is lower than the kernels need."""
    try:
        return limits.lowered(dataclasses.asdict(limits))  # which refuses each that is under its least
    except InputError as error:
        raise BackendError(f"{name} cannot run compute shaders: {error}") from None


def shape_of_buffer(nbytes: int, dtype: DType, shape: Sequence[int | None]) -> tuple[int, ...]:
    """The shape of the tensor that fills a caller's buffer. One size may be unknown."""
    check_shareable(dtype)
    known = dtype.itemsize
    for size in shape:
        known *= 1 if size is None else size
    unknown = list(shape).count(None)
    if unknown > 1 or not known or nbytes % known or (not unknown and nbytes != known):
        raise InputError(f"cannot tell how a buffer of {nbytes} bytes holds {dtype} of the shape {list(shape)}")
    return tuple(nbytes // known if size is None else size for size in shape)


def check_shareable(dtype: DType) -> None:
    if dtype.itemsize < 4:
        raise InputError(f"a shared buffer or texture must hold 32-bit or 64-bit elements, not {dtype}")
