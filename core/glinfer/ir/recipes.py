"""Constants that are computed from others when they are read. The plan cache stores the recipe, and not the data."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from glinfer import dtypes
from glinfer.dtypes import Array, DType
from glinfer.ir.graph import Constant

#: The unsigned type of each number of bits.
UNSIGNED = {2: dtypes.from_onnx(TensorProto.UINT2), 4: dtypes.from_onnx(TensorProto.UINT4), 8: dtypes.UINT8}


class Recipe(ABC):
    """A dataclass that serves as a constant's `read`."""

    @abstractmethod
    def __call__(self) -> Array: ...

    @abstractmethod
    def constant(self) -> Constant:
        """The constant that this recipe makes. Its key is derived from those of its ingredients."""


@dataclass(frozen=True, eq=False)
class Converted(Recipe):
    """A constant in another type."""

    original: Constant
    dtype: DType

    def __call__(self) -> Array:
        return self.original.read().astype(self.dtype)

    def constant(self) -> Constant:
        return Constant(f"{self.original.key} as {self.dtype}", self.original.shape, self.dtype, self)


@dataclass(frozen=True, eq=False)
class BitFields(Recipe):
    """The narrow integers that a constant's bytes hold, lowest bits first."""

    packed: Constant
    bits: int
    shape: tuple[int, ...]

    def __call__(self) -> Array:
        shifted: Array = self.packed.read().reshape(-1, 1) >> np.arange(0, 8, self.bits, dtype=dtypes.UINT8)
        return np.asarray(shifted & 2**self.bits - 1, UNSIGNED[self.bits]).reshape(self.shape)

    def constant(self) -> Constant:
        dtype = UNSIGNED[self.bits]
        return Constant(f"{self.packed.key} as {dtype}{self.shape}", self.shape, dtype, self)


@dataclass(frozen=True, eq=False)
class Joined(Recipe):
    """The elements of some constants of one type, one after another."""

    parts: tuple[Constant, ...]

    def __call__(self) -> Array:
        return np.concatenate([part.read().reshape(-1) for part in self.parts])

    def constant(self) -> Constant:
        size = sum(math.prod(part.shape) for part in self.parts)
        return Constant(" and ".join(part.key for part in self.parts), (size,), self.parts[0].dtype, self)
