"""What the fragment kernels are compiled for: a context's capabilities, and a session's options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from glinfer.errors import InputError
from glinfer.layout import Kind, Strategy, find_kind, find_strategy


@dataclass(frozen=True)
class Capabilities:
    """The defaults are what nearly every browser has."""

    #: As `get_glsl` takes it.
    glsl: int
    max_texture_size: int = 4096
    samplers: int = 16
    render_targets: int = 4
    float_textures: bool = True
    #: Whether float32 can be both rendered to and read back.
    float_targets: bool = True
    half_textures: bool = False
    half_targets: bool = False
    #: How many bits of an index are exact. Only GLSL ES 1.00 may have fewer than 31.
    index_bits: int = 24

    def lowered(self, limits: Mapping[str, Any]) -> Self:
        """With some limits lowered, or features turned off."""
        names = [field.name for field in fields(self) if field.name != "glsl"]
        for name, value in limits.items():
            if name not in names:
                raise InputError(f"there is no limit {name!r}: choose from {', '.join(names)}")
            least = 0 if isinstance(getattr(self, name), bool) else 2 if name == "samplers" else 1
            if not isinstance(value, int) or value < least:
                raise InputError(f"the limit {name} must be a whole number of at least {least}, not {value!r}")
        lower = replace(self, **{name: min(getattr(self, name), value) for name, value in limits.items()})
        return replace(
            lower,
            float_targets=lower.float_targets and lower.float_textures,
            half_targets=lower.half_targets and lower.half_textures,
        )


@dataclass(frozen=True)
class Options:
    """A session's options, checked."""

    pack: bool | None = None
    half: bool = False
    keep_textures: bool = True
    matmul_max_batch_size: int | None = None
    layout: Kind | None = None
    layout_strategy: Strategy | None = None
    #: Whether `half` also narrows the weights, as it does in an export, whose weights are a download.
    half_weights: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        pack, batch = given.get("pack"), given.get("matmul_max_batch_size")
        mode, added = given.get("texture_cache_mode", "full"), given.get("layouts")
        kind, strategy = given.get("layout"), given.get("layout_strategy")
        if pack not in (None, True, False):
            raise InputError(f"pack must be True, False or None, not {pack!r}")
        if mode not in ("full", "initializer_only"):
            raise InputError(f"texture_cache_mode must be 'full' or 'initializer_only', not {mode!r}")
        if batch is not None and (not isinstance(batch, int) or batch < 1):
            raise InputError(f"matmul_max_batch_size must be a positive whole number or None, not {batch!r}")
        options = cls(
            None if pack is None else bool(pack),
            given.get("precision") == "float16",
            mode == "full",
            batch,
            None if kind is None else find_kind(kind, added),
            None if strategy is None else find_strategy(strategy, added),
        )
        if options.pack is False and options.layout and options.layout.channels > 1:
            raise InputError(f"the layout {options.layout.name} is packed, but pack is False")
        return options
