"""A kind and a strategy, applied to a shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from glinfer.errors import InputError, PluginError, UnsupportedError
from glinfer.ir import Shape, Size, Sym, hint, product, strides_of
from glinfer.layout.kinds import KINDS, Kind
from glinfer.layout.strategies import STRATEGIES, Strategy

_Layout = TypeVar("_Layout", Kind, Strategy)


@dataclass(frozen=True)
class TextureLayout:
    """The texel at an index of `texel_shape` has the number `index · strides`, counted along the texture's rows."""

    width: int
    height: Size
    channels: int
    texel_shape: Shape
    strides: Shape


def texture_layout(
    shape: Sequence[Size], kind: str | Kind, max_size: int, strategy: str | Strategy = "prefer_logical"
) -> TextureLayout:
    """The texture for a tensor. Raises UnsupportedError if a side would be longer than `max_size`."""
    kind, strategy = find_kind(kind), find_strategy(strategy)
    if max_size < 1 or any(n < 0 for n in shape):
        raise InputError(f"there is no texture for the shape {list(shape)} with sides of at most {max_size}")
    sizes = tuple(n if strategy.symbolic and isinstance(n, Sym) else int(n) for n in shape)
    texels = (sizes or (1,)) if kind.counts_texels else kind.texel_shape(sizes)
    width, height = (1, 1) if product(texels) == 0 else strategy.extent(texels, kind, max_size)
    if width * hint(height) < hint(product(texels)):
        raise PluginError(f"the strategy {strategy.name} put {list(texels)} texels in {width} x {height}")
    if width > max_size or height > max_size:
        raise UnsupportedError(f"{list(shape)} needs {width} x {height} texels, and the limit is {max_size} a side")
    return TextureLayout(width, height, kind.channels, texels, strides_of(texels))


def find_kind(kind: str | Kind, added: Iterable[object] | None = None) -> Kind:
    """The kind of a name: a built-in one, or else one of `added`, which defaults to the installed plugins'."""
    return kind if isinstance(kind, Kind) else _find(kind, KINDS, added)


def find_strategy(strategy: str | Strategy, added: Iterable[object] | None = None) -> Strategy:
    """The strategy of a name, found as in `find_kind`."""
    return strategy if isinstance(strategy, Strategy) else _find(strategy, STRATEGIES, added)


def _find(name: str, built_in: Sequence[_Layout], added: Iterable[object] | None) -> _Layout:
    known = {item.name: item for item in built_in}
    family = type(built_in[0])
    if name not in known:
        if added is None:
            from glinfer._registry import installed  # plugins import this package, so not before it is needed

            added = installed().layouts
        known |= {item.name: item for item in added if isinstance(item, family)}
    if name not in known:
        raise InputError(f"there is no layout {family.__name__.lower()} {name!r}: choose one of {', '.join(known)}")
    return known[name]
