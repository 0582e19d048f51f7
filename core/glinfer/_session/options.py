"""A session's options: checked once, and sent along when it is pickled."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from glinfer._registry import Registry, installed
from glinfer.errors import InputError

_PRECISIONS = ("float32", "float16")


@dataclass(frozen=True)
class Options:
    backend: str
    host_fallback: bool
    device: int | str | None
    precision: str
    plugins: tuple[object, ...]
    block_plugins: tuple[str, ...]
    max_loop_iterations: int | None
    of_backend: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.backend, str):
            raise InputError(f"backend must be a name, not {self.backend!r}; glinfer.ort takes onnxruntime's arguments")
        if foreign := self.of_backend.keys() & {"providers", "provider_options", "sess_options"}:
            raise InputError(f"{min(foreign)} is onnxruntime's argument: give backend instead, or use glinfer.ort")
        if self.host_fallback not in (True, False):
            raise InputError(f"host_fallback must be True or False, not {self.host_fallback!r}")
        if not isinstance(self.device, numbers.Integral | str | None):
            raise InputError(f"device must be an index or part of a name, not {self.device!r}")
        if self.precision not in _PRECISIONS:
            raise InputError(f"precision must be {' or '.join(map(repr, _PRECISIONS))}, not {self.precision!r}")
        bound = self.max_loop_iterations
        if bound is not None and not (isinstance(bound, numbers.Integral) and bound >= 0):
            raise InputError(f"max_loop_iterations must be None or a whole number from 0, not {bound!r}")
        if "numpy" in self.block_plugins:
            raise InputError("the plugin numpy cannot be blocked, as constants are folded on it: use host_fallback")

    def registry(self) -> Registry:
        return Registry(self.plugins, self.block_plugins) if self.plugins or self.block_plugins else installed()

    def shared(self) -> dict[str, Any]:
        """What backends and operators are given."""
        common = {"device": self.device, "precision": self.precision, "max_loop_iterations": self.max_loop_iterations}
        return {**common, **self.of_backend}

    def portable(self) -> Options:
        """With modules by their names, since a module cannot be pickled."""
        plugins = tuple(plugin.__name__ if isinstance(plugin, ModuleType) else plugin for plugin in self.plugins)
        return replace(self, plugins=plugins)


def several(value: Any) -> tuple[Any, ...]:
    """The items of a list. One item alone is a list of it, and a name is not its letters."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
