"""Converts between a tensor's elements, in order, and the texels that hold them."""

import math

import numpy as np

from glinfer.dtypes import Array, DType
from glinfer_webgl_compat._program import Format, Texture

#: For each format, the type of a channel and their number.
CHANNELS: dict[Format, tuple[DType, int]] = {
    "r32f": (np.dtype(np.float32), 1),
    "rgba32f": (np.dtype(np.float32), 4),
    "rgba16f": (np.dtype(np.float16), 4),
    "rgba8": (np.dtype(np.uint8), 4),
    "r32ui": (np.dtype(np.uint32), 1),
    "rg32ui": (np.dtype(np.uint32), 2),
}


def _element_type(format: Format, lanes: int) -> DType:
    if format == "rg32ui":
        return np.dtype(np.uint64)
    return np.dtype(np.float32) if (format, lanes) == ("rgba8", 1) else CHANNELS[format][0]


def texels_of(array: Array, format: Format, lanes: int, width: int, height: int) -> Array:
    """Contiguous texels, [height, width, channels], with zeros after the last element."""
    channel, channels = CHANNELS[format]
    element = _element_type(format, lanes)
    room = channel.itemsize * channels // element.itemsize
    if array.dtype.kind not in "biuf":
        array = array.astype(np.float32)  # exact for every narrow type, and the only cast that all of them have
    if array.dtype.kind == "f" and element.kind == "u":
        array = array.astype(np.int64)
    if room == lanes and array.size == height * width * lanes:
        elements = np.ascontiguousarray(array, element).reshape(-1)
    else:
        elements = np.zeros(height * width * room, element)
        elements[:: room // lanes][: array.size] = array.reshape(-1)
    return elements.view(channel).reshape(height, width, channels)


def elements_of(pixels: Array, format: Format, lanes: int, count: int, dtype: DType) -> Array:
    """The first `count` elements of pixels that were read back, which have four channels whatever the format."""
    elements = pixels.reshape(-1, 4).view(_element_type(format, lanes))[:, :lanes].reshape(-1)[:count]
    if format == "r32ui" and dtype.kind != "u":
        elements = elements.view(np.int32)
    with np.errstate(all="ignore"):
        return elements.astype(dtype)


def packed_weights(texture: Texture) -> Array:
    """The texels of a texture of weights, as `texImage2D` takes them."""
    weights, height = texture.weights, texture.height
    assert weights is not None and isinstance(height, int)
    array, lanes = weights.data.read().reshape(weights.shape), math.prod(weights.block)
    if weights.block[-1] != lanes or weights.shape[-1] % lanes:
        array = np.pad(array, [(0, -size % n) for size, n in zip(weights.shape, weights.block, strict=True)])
        blocks = array.reshape([m for size, n in zip(array.shape, weights.block, strict=True) for m in (size // n, n)])
        array = blocks.transpose([*range(0, blocks.ndim, 2), *range(1, blocks.ndim, 2)])
    array = array.reshape(-1)[weights.first_row * texture.width * lanes :][: height * texture.width * lanes]
    if weights.bias:
        array = array.astype(np.int16) + weights.bias
    return texels_of(array, texture.format, lanes, texture.width, height)
