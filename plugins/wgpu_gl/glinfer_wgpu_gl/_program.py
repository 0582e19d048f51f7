"""A compiled schedule, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ShaderCode:
    """A shader's text, and for each of its storage bindings whether it is written."""

    source: str
    writable: tuple[bool, ...]
