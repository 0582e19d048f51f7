"""How a tensor lies in a texture. Its submodules are private."""

from glinfer.layout.kinds import Kind
from glinfer.layout.strategies import Strategy
from glinfer.layout.textures import TextureLayout, find_kind, find_strategy, texture_layout

__all__ = ["Kind", "Strategy", "TextureLayout", "find_kind", "find_strategy", "texture_layout"]
