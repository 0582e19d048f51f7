"""Loads plugins, each on its own, and gathers what they add. Importing it loads neither numpy nor onnx."""

from __future__ import annotations

import functools
import importlib
import logging
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pluggy

from glinfer import _extras, hooks
from glinfer.contracts import Kind, Operator

if TYPE_CHECKING:
    from glinfer.backend import Backend, Device, Kernel
    from glinfer.export import ExportTarget
    from glinfer.layout.kinds import Kind as LayoutKind
    from glinfer.layout.strategies import Strategy

_log = logging.getLogger("glinfer")
_BUILT_IN = {"operators": "glinfer._ops", "numpy": "glinfer._numpy_backend", "passes": "glinfer._passes"}
#: What each hook returns some of. The classes are named, so that only those in use are imported.
HOOKS = {
    "glinfer_ops": ["glinfer.contracts:Operator"],
    "glinfer_backends": ["glinfer.backend:Backend"],
    "glinfer_kernels": ["glinfer.backend:Kernel"],
    "glinfer_layouts": ["glinfer.layout.kinds:Kind", "glinfer.layout.strategies:Strategy"],
    "glinfer_passes": ["glinfer.hooks:Pass"],
    "glinfer_commands": ["glinfer.hooks:Command"],
    "glinfer_export_targets": ["glinfer.export:ExportTarget"],
}


class Plugin:
    """One plugin. It is imported, and each of its hooks is called, when that is first needed."""

    def __init__(self, name: str, origin: str, load: Callable[[], object]) -> None:
        self.name, self.origin, self._load = name, origin, load
        #: What has gone wrong with it so far.
        self.problems: list[str] = []
        self._results: dict[str, list[Any]] = {}

    @property
    def built_in(self) -> bool:
        return self.origin == "built in"

    @property
    def is_ours(self) -> bool:
        """Whether it is part of this project, and not a third party's."""
        return self.built_in or _extras.normalized(self.origin) in _extras.own_distributions()

    def adds(self, hook: str) -> list[Any]:
        """What one of HOOKS returns."""
        if hook not in self._results:
            self._results[hook] = [
                item for function in self._hooks.get(hook, ()) for item in self._call(hook, function)
            ]
        return self._results[hook]

    def report(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)
            _log.warning("the plugin %s is broken: %s", self.name, problem)

    def _crashed(self, doing: str, error: BaseException) -> None:
        if self.built_in:
            raise error
        self.report(f"{doing} raised {type(error).__name__}: {' '.join(str(error).split())}")

    @functools.cached_property
    def _hooks(self) -> dict[str, list[Callable[..., Any]]]:
        # A manager of its own, so that a plugin that fails halfway leaves nothing behind.
        manager = pluggy.PluginManager("glinfer")
        manager.add_hookspecs(hooks)
        try:
            plugin = self._load()
            manager.register(plugin, self.name)
        except (Exception, SystemExit) as error:
            self._crashed("loading it", error)
            return {}
        found = {caller.name: caller.get_hookimpls() for caller in manager.get_hookcallers(plugin) or ()}
        for name, implementations in found.items():
            if name not in HOOKS and not all(one.optionalhook for one in implementations):
                self.report(f"there is no hook {name}: the hooks are {', '.join(HOOKS)}")
        for name in HOOKS:
            if name not in found and hasattr(plugin, name):
                self.report(f"{name} is not marked with @glinfer.hookimpl")
        if not found and not self.problems:
            self.report("it implements no hook")
        return {name: [one.function for one in implementations] for name, implementations in found.items()}

    def _call(self, hook: str, function: Callable[..., Any]) -> list[Any]:
        try:
            result = function()
            items = list(result) if isinstance(result, Iterable) else None
        except (Exception, SystemExit) as error:
            self._crashed(hook, error)
            return []
        expected = tuple(map(pkgutil.resolve_name, HOOKS[hook]))
        named = " or ".join(kind.__name__ for kind in expected)
        if items is None:
            self.report(f"{hook} returned {type(result).__name__}, not a list of {named}")
            return []
        for item in items:
            if not isinstance(item, expected):
                self.report(f"{hook} returned a list with {type(item).__name__} in it, not {named}")
        return [item for item in items if isinstance(item, expected)]


def _added(plugin: object) -> Plugin:
    """A plugin that a session was given: an object with hooks, a module's name, or a lone operator."""
    if isinstance(plugin, str):
        return Plugin(plugin, "added", functools.partial(importlib.import_module, plugin))
    if isinstance(plugin, Operator):
        return Plugin(plugin.name, "added", lambda: SimpleNamespace(glinfer_ops=hooks.hookimpl(lambda: [plugin])))
    return Plugin(getattr(plugin, "__name__", type(plugin).__name__), "added", lambda: plugin)


class Registry:
    """The built-in and the installed plugins, with some added and some blocked by name."""

    def __init__(self, added: Sequence[object] = (), blocked: Iterable[str] = ()) -> None:
        self.blocked = blocked = set(blocked)
        points = sorted(metadata.entry_points(group="glinfer"), key=lambda point: point.name)
        points = [point for point in points if point.name not in blocked]
        modules = {point.value for point in points}
        self.plugins = [
            *(
                Plugin(name, "built in", functools.partial(importlib.import_module, module))
                for name, module in _BUILT_IN.items()
                if name not in blocked
            ),
            *(Plugin(point.name, point.dist.name if point.dist else point.value, point.load) for point in points),
            *(plugin for plugin in map(_added, added) if plugin.name not in modules),
        ]

    @property
    def failures(self) -> dict[str, str]:
        """What is wrong with each broken plugin. This loads them all."""
        for gathered in ("operators", "backends", "_kernels", "layouts", "passes", "commands", "export_targets"):
            getattr(self, gathered)
        return {plugin.name: "; ".join(plugin.problems) for plugin in self.plugins if plugin.problems}

    def explain(self, message: str) -> str:
        """A message about something that is missing, with the broken plugins that might have had it."""
        return ". ".join([message, *(f"The plugin {name} is broken: {why}" for name, why in self.failures.items())])

    def _gather(self, hook: str) -> Iterator[tuple[Plugin, Any]]:
        for plugin in self.plugins:
            # The built-ins add no command or target, and take too long to import for `glinfer --help`.
            if not (plugin.built_in and hook in ("glinfer_commands", "glinfer_export_targets")):
                yield from ((plugin, item) for item in plugin.adds(hook))

    def _by_name(self, hook: str, what: str) -> dict[str, Any]:
        claims: dict[str, tuple[Plugin, Any]] = {}
        for plugin, item in self._gather(hook):
            if item.name in claims:
                plugin.report(f"the {what} {item.name} is already {claims[item.name][0].name}'s: block one of the two")
            else:
                claims[item.name] = plugin, item
        return {name: item for name, (_, item) in claims.items()}

    @functools.cached_property
    def operators(self) -> dict[tuple[str, str], list[Operator]]:
        """The contracts of each domain and name."""
        table: dict[tuple[str, str], list[Operator]] = {}
        owners: dict[tuple[str, str], Plugin] = {}
        for plugin, operator in self._gather("glinfer_ops"):
            key = operator.domain, operator.name
            rivals = table.setdefault(key, [])
            if not operator.overrides:
                owner = owners.setdefault(key, plugin)
                twice = any((o.since, o.kind, o.overrides) == (operator.since, operator.kind, False) for o in rivals)
                if owner is not plugin or twice:
                    name = ".".join(filter(None, key))
                    plugin.report(f"the operator {name} is already {owner.name}'s: say overrides=True to replace it")
                    continue
            rivals.append(operator)
        return table

    def operator(self, domain: str, name: str, opset: int, kind: Kind) -> Operator | None:
        """The contract of one kind that holds at an opset. An override hides those of every kind that it replaces."""
        holding = [operator for operator in self.operators.get((domain, name), ()) if operator.since <= opset]
        holding = [operator for operator in holding if operator.overrides] or holding
        latest_first = (operator for operator in reversed(holding) if operator.kind == kind)
        return max(latest_first, key=lambda operator: operator.since, default=None)

    @functools.cached_property
    def backends(self) -> dict[str, Backend]:
        return self._by_name("glinfer_backends", "backend")

    @functools.cached_property
    def commands(self) -> dict[str, hooks.Command]:
        return self._by_name("glinfer_commands", "command")

    @functools.cached_property
    def export_targets(self) -> dict[str, ExportTarget]:
        return self._by_name("glinfer_export_targets", "export target")

    @functools.cached_property
    def layouts(self) -> list[LayoutKind | Strategy]:
        return [one for _, one in self._gather("glinfer_layouts")]

    @functools.cached_property
    def passes(self) -> list[hooks.Pass]:
        """Highest priority first."""
        return sorted((one for _, one in self._gather("glinfer_passes")), key=lambda one: -one.priority)

    @functools.cached_property
    def _kernels(self) -> list[Kernel]:
        return sorted((kernel for _, kernel in self._gather("glinfer_kernels")), key=lambda kernel: -kernel.priority)

    def kernels(self, device: Device) -> list[Kernel]:
        """The kernels of a device, highest priority first."""
        return list(filter(device.takes, self._kernels))


@functools.cache
def installed() -> Registry:
    """The registry of sessions that neither add nor block a plugin."""
    return Registry()
