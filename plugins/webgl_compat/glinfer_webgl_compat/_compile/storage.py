"""Chooses each tensor's encoding and layout, and translates between its indices and its texels."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from glinfer import dtypes, ir
from glinfer.backend import fits_in_halves
from glinfer.dtypes import DType
from glinfer.errors import UnsupportedError
from glinfer.ir import Constant, Expr, Shape, Size, Tensor
from glinfer.layout import Kind, Strategy, find_kind, find_strategy, texture_layout
from glinfer_webgl_compat._program import Format, Weights
from glinfer_webgl_compat._target import Capabilities, Options

#: float32, float16: floats, in channels of that type. rgba8: a float32's bytes. byte: a narrow integer in each channel.
Encoding: TypeAlias = Literal["float32", "float16", "rgba8", "byte", "uint32", "uint64"]

_FORMATS: dict[Encoding, Format] = {
    "float32": "rgba32f",
    "float16": "rgba16f",
    "rgba8": "rgba8",
    "byte": "rgba8",
    "uint32": "r32ui",
    "uint64": "rg32ui",
}
_UNPACKED, _SQUARES, _QUADS = map(find_kind, ("unpacked", "packed", "packed_last_dimension"))
_WHOLE_ROWS = find_strategy("whole_rows")
_MAX_PARTS = 4096


@dataclass(frozen=True, eq=False)
class Storage:
    """How one tensor lies in texels. They fill `height` rows, which are dealt out over `parts` textures."""

    tensor: Tensor
    encoding: Encoding
    format: Format
    kind: Kind
    #: Whether the layout is that of the flattened tensor, which wastes nothing whatever the shape.
    flat: bool
    width: int
    height: Size
    parts: tuple[Size, ...]

    @property
    def lanes(self) -> int:
        return self.kind.channels

    @property
    def shape(self) -> Shape:
        """The shape that the kind's blocks divide."""
        return _laid_out_shape(self.tensor, self.kind, self.flat)

    @property
    def block(self) -> tuple[int, ...]:
        return (1,) * (len(self.shape) - len(self.kind.block)) + self.kind.block

    @property
    def texel_shape(self) -> Shape:
        return self.kind.texel_shape(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements follow each other, row-major and with no gaps."""
        *leading, last = self.shape
        whole = ir.known_factor(last) % self.lanes == 0 or ir.same_size(ir.product(leading), 1)
        return self.block[-1] == self.lanes and whole

    def locate(self, index: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The number of an element's texel, and its lane in it."""
        if self.flat:
            index = [ir.flatten(index, self.tensor.shape)]
        padded = [ir.as_index(0)] * (len(self.shape) - len(index)) + list(index)
        pairs = [ir.divide(i, n) if n > 1 else (i, ir.as_index(0)) for i, n in zip(padded, self.block, strict=True)]
        texel, lane = zip(*pairs, strict=True)
        return ir.flatten(texel, self.texel_shape), ir.flatten(lane, self.block)

    def elements(self, texel: Sequence[Expr]) -> list[tuple[Expr, ...]]:
        """The index of each lane of a texel. Those of padding are out of range."""
        indices = [
            tuple(i * n + offset for i, n, offset in zip(texel, self.block, offsets, strict=True))
            for offsets in np.ndindex(self.block)
        ]
        if self.flat:
            return [ir.unflatten(offset, self.tensor.shape) for (offset,) in indices]
        return [index[len(index) - self.tensor.ndim :] for index in indices]

    def weights(self, part: int) -> Weights:
        """How a constant is packed into one of its textures."""
        assert isinstance(self.tensor.source, Constant)
        bias = byte_offset(self.tensor.dtype) if self.encoding == "byte" else 0
        return Weights(self.tensor.source, tuple(map(int, self.shape)), self.block, bias, part * self.width)


def byte_offset(dtype: DType) -> int:
    """What is added to a narrow integer to make it a byte."""
    return 128 if dtypes.compute_type(dtype).kind == "i" else 0


def _laid_out_shape(tensor: Tensor, kind: Kind, flat: bool) -> Shape:
    shape = (tensor.size,) if flat else tensor.shape
    return (1,) * (max(len(kind.block), 1) - len(shape)) + shape


class StoragePolicy:
    """Gives the storage of each tensor, from the context's capabilities and the session's options."""

    def __init__(self, capabilities: Capabilities, options: Options) -> None:
        self.capabilities, self.options = capabilities, options
        self._packs = options.pack is not False and (options.layout is None or options.layout.channels > 1)
        self.writes_halves = options.half and capabilities.half_targets
        #: Whether a draw can write four floats to a texel.
        self.writes_quads = self._packs and (capabilities.float_targets or self.writes_halves)

    def textures_needed(self, tensor: Tensor) -> int:
        """The most textures that a tensor is split over, in whatever order its axes are stored."""
        lanes = 4 if self._packs and self._exact_encoding(tensor.dtype) == "float32" and _is_float(tensor) else 1
        return max(int(ir.ceil_div(tensor.size, lanes * self.capabilities.max_texture_size**2)), 1)

    def of_constant(self, tensor: Tensor, *, exact: bool = True) -> Storage:
        assert isinstance(tensor.source, Constant)
        if not _is_float(tensor):
            if dtypes.compute_type(tensor.dtype).itemsize == 1:
                return self._place(tensor, "byte", _QUADS, flat=not _has_whole_quads(tensor))
            return self._place(tensor, self._exact_encoding(tensor.dtype), _UNPACKED)
        if not self.capabilities.float_textures:
            return self._place(tensor, "rgba8", _UNPACKED)
        halved = self.options.half_weights and not exact and fits_in_halves(tensor.source)
        narrow = (halved or tensor.source.dtype == dtypes.FLOAT16) and self.capabilities.half_textures
        encoding: Encoding = "float16" if narrow else "float32"
        kind = self.options.layout or (_QUADS if self._packs else _UNPACKED)
        return self._place(tensor, encoding, kind, flat=kind is _QUADS and not _has_whole_quads(tensor))

    def of_transfer(self, tensor: Tensor) -> Storage:
        """Dense and exact, as the host reads and writes it."""
        encoding = self._exact_encoding(tensor.dtype)
        if self._packs and encoding == "float32" and _is_float(tensor):
            return self._place(tensor, encoding, _QUADS, flat=not _has_whole_quads(tensor))
        return self._place(tensor, encoding, _UNPACKED)

    def of_result(self, tensor: Tensor, *, exact: bool) -> Storage:
        """For what a Map or a Reduce writes. Unless it must be `exact`, half precision may apply."""
        kind = self.options.layout or _UNPACKED
        if self._packs and self.options.layout is None:
            if _has_whole_quads(tensor) or (self.options.pack and tensor.ndim < 2):
                kind = _QUADS
            elif self.options.pack:
                kind = _SQUARES
        encoding = self._exact_encoding(tensor.dtype)
        if _is_float(tensor) and self.writes_halves and not exact and kind.channels == 4:
            encoding = "float16"
        if kind.channels > 1 and not (_is_float(tensor) and encoding != "rgba8"):
            kind = _UNPACKED
        return self._place(tensor, encoding, kind)

    def of_product(self, tensor: Tensor, *, exact: bool) -> Storage:
        """Four consecutive floats of the last axis in each texel, as the tuned kernels write them."""
        half = self.writes_halves and not exact
        return self._place(tensor, "float16" if half else "float32", _QUADS)

    def of_single(self, tensor: Tensor) -> Storage:
        """One element in each texel, however large the tensor."""
        return self._place(tensor, self._exact_encoding(tensor.dtype), _UNPACKED, may_pack=False)

    def of_overflow_flag(self, tensor: Tensor) -> Storage:
        return self._place(tensor, "rgba8", _UNPACKED)

    def _exact_encoding(self, dtype: DType) -> Encoding:
        if self.capabilities.glsl != 1 and not dtypes.is_float(dtype):
            return "uint64" if dtype.itemsize == 8 else "uint32"
        return "float32" if self.capabilities.float_targets else "rgba8"

    def _place(
        self, tensor: Tensor, encoding: Encoding, kind: Kind, *, flat: bool = False, may_pack: bool = True
    ) -> Storage:
        if tensor.size > 1 << (bits := self.capabilities.index_bits):
            raise UnsupportedError(f"{_named(tensor)} has more elements than {bits}-bit indices reach")
        side, asked = self.capabilities.max_texture_size, self.options.layout_strategy
        shape = _laid_out_shape(tensor, kind, flat)
        strategies: list[Strategy] = [_WHOLE_ROWS]
        if asked is not None and (asked.symbolic or all(isinstance(n, int) for n in shape)):
            strategies.insert(0, asked)
        for strategy in strategies:
            with contextlib.suppress(UnsupportedError):
                layout = texture_layout(kind.texel_shape(shape) if kind.counts_texels else shape, kind, side, strategy)
                form = self._format(encoding, kind)
                return Storage(tensor, encoding, form, kind, flat, layout.width, layout.height, (layout.height,))
        has_lanes = encoding in ("float16", "byte") or (encoding == "float32" and self._packs and _is_float(tensor))
        return self._split(tensor, encoding, _QUADS if has_lanes and may_pack else _UNPACKED)

    def _split(self, tensor: Tensor, encoding: Encoding, kind: Kind) -> Storage:
        side = self.capabilities.max_texture_size
        height = ir.ceil_div(tensor.size, kind.channels * side)
        full = int(ir.ceil_div(height, side)) - 1
        if full >= _MAX_PARTS:
            raise UnsupportedError(f"{_named(tensor)} would take {full + 1} textures of the greatest size, {side}")
        parts = (side,) * full + (height - full * side,)
        return Storage(tensor, encoding, self._format(encoding, kind), kind, True, side, height, parts)

    def _format(self, encoding: Encoding, kind: Kind) -> Format:
        return (
            "r32f"
            if encoding == "float32" and kind.channels == 1 and self.capabilities.glsl != 1
            else _FORMATS[encoding]
        )


def _is_float(tensor: Tensor) -> bool:
    return dtypes.is_float(tensor.dtype)


def _has_whole_quads(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and ir.known_factor(tensor.shape[-1]) % 4 == 0


def _named(tensor: Tensor) -> str:
    return f"a tensor {list(map(ir.hint, tensor.shape))} of {', '.join(tensor.origin) or 'the model'}"
