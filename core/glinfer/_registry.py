"""Loads plugins, each on its own, and gathers what they add."""

from __future__ import annotations

import functools
import importlib
import logging
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import pluggy

from glinfer import hooks

if TYPE_CHECKING:
    from glinfer.backend import Backend, Kernel
    from glinfer.contracts import Kind, Operator

_log = logging.getLogger("glinfer")
_BUILT_IN = {"operators": "glinfer._ops", "numpy": "glinfer._numpy_backend", "passes": "glinfer._passes"}


class Registry:
    """The installed plugins, with some added and some blocked."""

    def __init__(self, added: Sequence[object] = (), blocked: Iterable[str] = ()) -> None:
        self.failures: dict[str, str] = {}
        self._manager = pluggy.PluginManager("glinfer")
        self._manager.add_hookspecs(hooks)
        loaders = {name: functools.partial(importlib.import_module, module) for name, module in _BUILT_IN.items()}
        for name, load in [*loaders.items(), *((e.name, e.load) for e in metadata.entry_points(group="glinfer"))]:
            if name not in blocked:
                try:
                    self._manager.register(load(), name)
                except Exception as error:
                    self._fail(name, f"{type(error).__name__}: {error}")
        for plugin in added:
            self._manager.register(plugin)

    def _fail(self, plugin: str, reason: str) -> None:
        self.failures[plugin] = reason
        _log.warning("the plugin %s failed: %s", plugin, reason)

    def _gather(self, hook: str) -> list[Any]:
        return [item for items in reversed(getattr(self._manager.hook, hook)()) for item in items]

    @functools.cached_property
    def operators(self) -> dict[tuple[str, str], list[Operator]]:
        table: dict[tuple[str, str], list[Operator]] = {}
        for operator in self._gather("glinfer_ops"):
            table.setdefault((operator.domain, operator.name), []).append(operator)
        return table

    @functools.cached_property
    def backends(self) -> dict[str, Backend]:
        return {backend.name: backend for backend in self._gather("glinfer_backends")}

    @functools.cached_property
    def passes(self) -> list[hooks.Pass]:
        return sorted(self._gather("glinfer_passes"), key=lambda one: -one.priority)

    @functools.cached_property
    def _kernels(self) -> list[Kernel]:
        return sorted(self._gather("glinfer_kernels"), key=lambda kernel: -kernel.priority)

    def kernels(self, backend: str) -> list[Kernel]:
        """The kernels of a backend, highest priority first."""
        return [kernel for kernel in self._kernels if backend in kernel.backends]

    def operator(self, domain: str, name: str, opset: int, kind: Kind) -> Operator | None:
        """The contract of one kind that holds at an opset."""
        holding = [o for o in self.operators.get((domain, name), ()) if o.kind == kind and o.since <= opset]
        return max(holding, key=lambda operator: (operator.overrides, operator.since), default=None)


@functools.cache
def installed() -> Registry:
    """The registry of sessions that neither add nor block a plugin."""
    return Registry()
