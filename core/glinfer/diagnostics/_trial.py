"""A session with a full set of inputs, made up where none were given."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from glinfer import dtypes
from glinfer._frontend.files import ModelSource
from glinfer._session import InferenceSession
from glinfer._session.devices import AUTO_WITH_SHADERS
from glinfer.dtypes import Array
from glinfer.errors import GlinferError, InputError

Inputs: TypeAlias = Mapping[str, Any] | None
Shapes: TypeAlias = Mapping[str, Sequence[int]] | None

_log = logging.getLogger("glinfer")
_CHANNELS, _PICTURE_SIDE = (1, 3, 4), 224
_WARMING_SECONDS = 1.2


@dataclass(frozen=True)
class Trial:
    session: InferenceSession
    feeds: dict[str, Any]

    def run(self) -> list[Any]:
        return self.session.run(None, self.feeds)

    def warm_up(self) -> None:
        """Keep a discrete GPU busy until its clocks have risen. At rest they fall to as little as a fifth."""
        deadline = time.perf_counter() + _WARMING_SECONDS * (self.session.device.kind == "discrete")
        while time.perf_counter() < deadline:
            self.run()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(value.shape) for name, value in self.feeds.items() if hasattr(value, "shape")}


def with_shaders(options: Mapping[str, Any]) -> dict[str, Any]:
    """A session's options, changed so that "auto" with no GPU takes a software renderer, and not NumPy."""
    backend = options.get("backend", "auto")
    return {**options, "backend": AUTO_WITH_SHADERS if backend == "auto" else backend}


@contextlib.contextmanager
def open_trial(model: ModelSource, inputs: Inputs, shapes: Shapes, options: Mapping[str, Any]) -> Iterator[Trial]:
    with InferenceSession(model, **options) as session:
        session._plan_cache = None  # a cached plan has no schedule to report on
        feeds, guess = complete_inputs(session, inputs or {}, shapes or {})
        try:
            yield Trial(session, feeds)
        except GlinferError as error:
            if guess:
                error.add_note(guess)
            raise
        if guess:
            _log.warning("%s", guess)


def complete_inputs(
    session: InferenceSession, inputs: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Any], str]:
    """All the inputs, and a sentence on the sizes that had to be guessed, if any were."""
    declared = {value.name: value for value in session.get_inputs()}
    if "" in shapes:  # as in `--shape 1,3,224,224`
        if len(declared) != 1:
            raise InputError(f"say which of the inputs {list(declared)} has the shape {list(shapes[''])}")
        shapes = {name or next(iter(declared)): shape for name, shape in shapes.items()}
    for name in shapes:
        if name not in declared:
            raise InputError(f"a shape is given for {name!r}, but the inputs are {list(declared)}")
        if name in inputs:
            raise InputError(f"{name!r} is given both as data and as a shape")
    given = {**shapes, **{name: x.shape for name, x in inputs.items() if name in declared and hasattr(x, "shape")}}
    named_sizes = {
        dim: size
        for name, shape in given.items()
        for dim, size in zip(declared[name].shape, shape, strict=False)
        if isinstance(dim, str)
    }
    feeds, guessed = dict(inputs), []
    random = np.random.default_rng(0)
    for name, value in declared.items():
        if name in feeds:
            continue
        dims: Sequence[Any] = shapes.get(name, value.shape)
        sizes = [named_sizes.get(dim) if isinstance(dim, str) else dim for dim in dims]
        shape = _guess(sizes)
        if None in sizes:
            guessed.append(f"{name!r} as {shape}")
        feeds[name] = _generate(name, value.type, shape, random)
    return feeds, f"no shape was given, so free sizes were guessed: {', '.join(guessed)}" if guessed else ""


def _guess(sizes: Sequence[int | None]) -> list[int]:
    """A free size is 1, except in the picture of an image with its channels first or last."""
    picture: tuple[int, ...] = ()
    if len(sizes) == 4:
        picture = (2, 3) if sizes[1] in _CHANNELS else (1, 2) if sizes[3] in _CHANNELS else ()
    free = [axis for axis, size in enumerate(sizes) if size is None]
    side = _PICTURE_SIDE if set(picture) <= set(free) else 1
    return [(side if axis in picture else 1) if size is None else size for axis, size in enumerate(sizes)]


def _generate(name: str, onnx_type: str, shape: Sequence[int], random: np.random.Generator) -> Array:
    if not onnx_type.startswith("tensor("):
        raise InputError(f"cannot generate {name!r}, which is a {onnx_type}")
    dtype = dtypes.from_onnx(TensorProto.DataType.Value(onnx_type[len("tensor(") : -1].upper()))
    try:
        if dtypes.is_float(dtype):
            return np.asarray(random.standard_normal(shape, np.float32), dtype)
        if dtype in (dtypes.INT8, dtypes.UINT8):
            return random.integers(*dtypes.integer_range(dtype), shape, dtype, endpoint=True)
        # Wider integers are indices, masks and lengths, and 1 is valid as any of them.
        return np.full(shape, "text" if dtype == dtypes.STRING else 1, dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"cannot generate {name!r} in the shape {list(shape)}: {error}") from None
