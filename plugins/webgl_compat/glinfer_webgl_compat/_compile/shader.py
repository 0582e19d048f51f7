"""Prints one fragment shader: its loads from textures, its loops, and what it writes."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from glinfer import ir
from glinfer.codegen import Printer, comment_text
from glinfer.ir import Expr, Size, Sym, Tensor
from glinfer_webgl_compat._compile import stand_ins
from glinfer_webgl_compat._compile.storage import Storage, byte_offset
from glinfer_webgl_compat._glsl import get_glsl

#: No loop is longer. Mesa silently ends a shader's loops after 65,535 iterations in all.
LONGEST_LOOP = 8192


@dataclass(frozen=True)
class Placed:
    """A tensor in memory: its storage, and the texture of each part.

    A matrix may instead be dealt out row by row over several `bands`, each a texture that lies as `storage` says.
    """

    storage: Storage
    textures: tuple[int, ...]
    bands: int = 1


class _Address(NamedTuple):
    x: Expr
    y: Expr
    band: Expr
    lane: Expr


class Shader(Printer):
    """GLSL ES 3.00 or 3.30."""

    library: Mapping[str, str] = {**Printer.library, **stand_ins.MODERN}

    def __init__(self, glsl: int, memory: Mapping[Tensor, Placed]) -> None:
        super().__init__()
        self.glsl = get_glsl(glsl)
        #: For each sampler, its texture and its type.
        self.samplers: dict[int, str] = {}
        self.sizes: list[Size] = []
        #: Whether some integer may leave the range in which this dialect is exact.
        self.may_be_inexact = False
        #: The tensors of which some load fetches every band, since its own is not known before the draw.
        self.bands_mixed: set[Tensor] = set()
        self._memory = memory
        self._addresses: dict[Expr, _Address] = {}
        self._outputs = ["vec4"]

    def symbol(self, size: Sym) -> str:
        number = next((n for n, known in enumerate(self.sizes) if ir.same_size(known, size)), None)
        return self.uniform(size) if number is None else f"size{number}"

    def uniform(self, size: Size) -> str:
        """A size as a uniform even if it is a plain number, so that draws which differ in it share the shader."""
        self.sizes.append(size)
        return f"size{len(self.sizes) - 1}"

    def declare_position(self) -> None:
        """Put this fragment's column and row in the variables x and y."""
        self.line("int x = int(gl_FragCoord.x);\nint y = int(gl_FragCoord.y);")

    def texel_index(self, storage: Storage, names: Sequence[str] = ()) -> list[Expr]:
        """The index of the texel at x and y, in variables. It is clamped, so that padding reads nothing odd."""
        x, y = ir.variable("x", storage.width), ir.variable("y", storage.height)
        extents = storage.texel_shape
        names = names or [f"t{axis}" for axis in range(len(extents))]
        first = next((axis for axis, n in enumerate(extents) if not ir.same_size(n, 1)), 0)
        index = (ir.as_index(0),) * first + ir.unflatten(y * storage.width + x, extents[first:])
        for name, i, extent in zip(names, index, extents, strict=True):
            if not ir.same_size(extent, 1):
                self.line(f"int {name} = {self.value(ir.apply('min', i, extent - 1))};")
        return list(map(ir.variable, names, extents))

    @contextlib.contextmanager
    def loops(self, counters: Sequence[tuple[str, Size]], needed: Sequence[Expr]) -> Iterator[None]:
        """Nested loops. The parts of `needed` that a loop does not change are computed before it."""
        counters = [(name, extent) for name, extent in counters if not ir.same_size(extent, 1)]
        with contextlib.ExitStack() as stack:
            for depth, (name, extent) in enumerate(counters):
                self._hoist(needed, {inner for inner, _ in counters[depth:]})
                stack.enter_context(self.loop(name, extent))
            if not counters:
                stack.enter_context(self.block(""))  # so that values of the variables it changes are forgotten
            yield

    @contextlib.contextmanager
    def loop(self, name: str, extent: Size) -> Iterator[None]:
        with self.block(f"for (int {name} = 0; {name} < {self.size(extent)}; {name}++)"):
            yield

    def quad(self, lanes: Sequence[Expr]) -> str:
        """Four floats as a vector. If they are one texel, in order, that is the texel itself."""
        if all(lane.op == "load" and self.storage(lane).encoding.startswith("float") for lane in lanes):
            places = [(lane.value, *self._address(lane)) for lane in lanes]
            in_order = [ir.fixed_value(place[-1]) for place in places]
            one_texel = all(a is b for place in places for a, b in zip(place[:-1], places[0][:-1], strict=True))
            if one_texel and all(isinstance(lane, int) and lane == n for n, lane in enumerate(in_order)):
                return self._texel(lanes[0])
        return self.let("vec4", f"vec4({', '.join(map(self.value, lanes))})")

    def storage(self, load: Expr) -> Storage:
        return self._memory[load.value].storage

    def load(self, node: Expr) -> str:
        storage, texel, lane = self.storage(node), self._texel(node), self._address(node).lane
        kind = self.type_name(node.dtype)
        if storage.encoding == "uint64":
            return f"{texel}.xy"
        fixed = ir.fixed_value(lane)
        if storage.encoding == "rgba8":
            held = f"float_from_bytes({texel})"
        else:
            held = f"{texel}.{'xyzw'[fixed]}" if isinstance(fixed, int) else f"lane_of({texel}, {self.value(lane)})"
        if storage.encoding == "byte":
            return f"{kind}(floor({held} * 255.0 + 0.5) - {byte_offset(node.dtype)}.0)"
        return held if kind == ("uint" if storage.encoding == "uint32" else "float") else f"{kind}({held})"

    def sampler(self, texture: int, is_integer: bool) -> int:
        self.samplers.setdefault(texture, "usampler2D" if is_integer else "sampler2D")
        return list(self.samplers).index(texture)

    def fetch(self, sampler: int, x: str, y: str) -> str:
        """Unlike texelFetch this clamps, so no index reads other memory. On Mesa it is also half as fast again."""
        return f"{self.glsl.texture2d}(texture{sampler}, (vec2({x}, {y}) + 0.5) * scale{sampler})"

    def store(self, storage: Storage, values: Sequence[Expr]) -> None:
        """Write a texel's lanes in a storage's encoding."""
        names = ", ".join(map(self.value, values))
        if storage.encoding in ("uint32", "uint64"):
            self.write([f"uvec4({names}, 0u, 0u)" if storage.encoding == "uint64" else f"uvec4({names})"], "uvec4")
        else:
            self.write([f"bytes_from_float(float({names}))" if storage.encoding == "rgba8" else f"vec4({names})"])

    def write(self, texels: Sequence[str], kind: str = "vec4") -> None:
        """Write one texel to each render target."""
        self._outputs = [kind] * len(texels)
        for target, texel in enumerate(texels):
            self.line(f"{self.glsl.output if len(texels) == 1 else self.target_name(target)} = {texel};")

    def target_name(self, target: int) -> str:
        return f"{self.glsl.output}{target}"

    def source(self, title: Sequence[str]) -> str:
        """The whole shader. `title` is comment lines, which follow the directives."""
        body = "\n".join(self.lines) + "\n"
        code = self.functions(body) + body
        declarations = [
            "precision highp float;",
            "precision highp int;",
            *(f"uniform highp {kind} texture{n};" for n, kind in enumerate(self.samplers.values())),
            *(f"uniform vec2 scale{n};" for n in range(len(self.samplers))),
            *(f"uniform int size{n};" for n in range(len(self.sizes))),
            *["uniform vec4 opaque;"] * ("opaque." in code),
            *self.declarations(),
        ]
        comments = [f"// {comment_text(line)}" for line in title]
        return "\n".join(filter(None, [*self.directives(), *comments, *declarations])) + "\n\n" + code

    def directives(self) -> list[str]:
        return [self.glsl.version]

    def declarations(self) -> list[str]:
        if len(self._outputs) == 1:
            return [self.glsl.output_declaration.replace("vec4", self._outputs[0])]
        return [f"layout(location = {n}) out {kind} {self.target_name(n)};" for n, kind in enumerate(self._outputs)]

    def texel_number(self, storage: Storage, wanted: Expr) -> Expr:
        return wanted

    def _address(self, load: Expr) -> _Address:
        if load not in self._addresses:
            placed, index, band = self._memory[load.value], load.args, ir.as_index(0)
            if placed.bands > 1:
                row, band = ir.divide(index[0], placed.bands)
                index = (row, index[1])
            texel, lane = placed.storage.locate(index)
            y, x = ir.divide(self.texel_number(placed.storage, texel), placed.storage.width)
            self._addresses[load] = _Address(x, y, band, lane)
        return self._addresses[load]

    def _texel(self, load: Expr) -> str:
        placed, (x, y, band, _) = self._memory[load.value], self._address(load)
        is_integer = placed.storage.encoding in ("uint32", "uint64")
        kind, side = "uvec4" if is_integer else "vec4", placed.storage.width
        # Each texture that may hold the texel, the row in it, and when the texel is in an earlier one.
        if placed.bands == 1:
            choices = [(texture, y - n * side, y < n * side) for n, texture in enumerate(placed.textures)]
        else:
            choices = [(texture, y, band < n) for n, texture in enumerate(placed.textures)]
            choices = choices[ir.lower_bound(band.low) : ir.upper_bound(band.high) + 1]
            if len(choices) > 1:
                self.bands_mixed.add(load.value)
        texel = ""
        for texture, row, is_earlier in choices:
            fetched = self.let(kind, self.fetch(self.sampler(texture, is_integer), self.value(x), self.value(row)))
            texel = self.let(kind, self.select(self.value(is_earlier), texel, fetched)) if texel else fetched
        return texel

    def _hoist(self, roots: Sequence[Expr], changing: set[str]) -> None:
        @functools.cache
        def operands(node: Expr) -> Sequence[Expr]:
            return self._address(node) if node.op == "load" else node.args

        varies: set[Expr] = set()
        for node in ir.post_order(roots, operands):
            if (node.op == "variable" and node.value in changing) or any(arg in varies for arg in operands(node)):
                varies.add(node)
                for arg in operands(node):
                    if arg not in varies:
                        self.value(arg)
        for root in roots:
            if root not in varies:
                self.value(root)
