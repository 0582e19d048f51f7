"""Prints the operations on fragments: the matrices that the lanes of a subgroup hold together."""

from typing import NamedTuple

from glinfer_wgpu_gl._compile.shader import Shader
from glinfer_wgpu_gl._target import Features


class Tile(NamedTuple):
    """A part of the shared array `tiles`, in blocks of 16 bytes. An odd pitch avoids bank conflicts."""

    start: int
    lines: int
    blocks: int

    @property
    def pitch(self) -> int:
        return self.blocks | 1

    @property
    def end(self) -> int:
        return self.start + self.lines * self.pitch


class Fragments:
    """They are loaded from and stored in the shared array `tiles`, whose elements are 16 bytes each."""

    def __init__(self, shader: Shader, features: Features, operands: str) -> None:
        shape = features.matrix(operands)
        assert shape is not None
        self._shader, self.shape = shader, shape
        element, self._sum = ("int8_t", "int") if operands == "int8" else ("float16_t", "float")
        kinds = {
            "A": (element, shape.rows, shape.depth),
            "B": (element, shape.depth, shape.columns),
            "Accumulator": (self._sum, shape.rows, shape.columns),
        }
        self._types = {
            use: f"coopmat<{kind}, gl_ScopeSubgroup, {rows}, {columns}, gl_MatrixUse{use}>"
            for use, (kind, rows, columns) in kinds.items()
        }

    def zero(self, name: str) -> None:
        """Declare a fragment of sums."""
        self._shader.line(f"{self._types['Accumulator']} {name} = {self._types['Accumulator']}({self._sum}(0));")

    def load(self, name: str, use: str, place: str, pitch: int, *, by_columns: bool = False) -> None:
        """Declare a fragment for a use: "A", "B" or "Accumulator"."""
        self._shader.line(f"{self._types[use]} {name};")
        self._shader.line(f"coopMatLoad({name}, tiles, uint({place}), {pitch}u, {_layout(by_columns)});")

    def store(self, name: str, place: str, pitch: int) -> None:
        self._shader.line(f"coopMatStore({name}, tiles, uint({place}), {pitch}u, {_layout(False)});")

    def multiply(self, total: str, a: str, b: str) -> None:
        self._shader.line(f"{total} = coopMatMulAdd({a}, {b}, {total});")


def _layout(by_columns: bool) -> str:
    return f"gl_CooperativeMatrixLayout{'Column' if by_columns else 'Row'}Major"
