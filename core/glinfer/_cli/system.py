"""The subcommands that list this installation's devices and plugins."""

from argparse import Namespace
from typing import Any

from glinfer._cli.terminal import one_line, say, show_json, show_table
from glinfer._registry import HOOKS, Plugin, installed
from glinfer.backend import Backend, DeviceInfo
from glinfer.errors import GlinferError

_NAMES_SHOWN = 12


def devices(arguments: Namespace) -> None:
    found = {name: devices_of(backend) for name, backend in installed().backends.items()}
    if arguments.json:
        show_json([{"backend": name, "devices": infos, "error": error} for name, (infos, error) in found.items()])
        return
    width = max(map(len, found))
    for name, (infos, error) in found.items():
        for line in [f"unavailable: {error}"] if error else map(describe, infos):
            say(f"{name:{width}}  {line}")


def devices_of(backend: Backend) -> tuple[list[DeviceInfo], str | None]:
    try:
        infos = list(backend.devices())
    except Exception as error:  # one plugin's fault must not hide the others' devices
        return [], one_line(error if isinstance(error, GlinferError) else repr(error))
    return infos, None if infos else "it found no device"


def describe(info: DeviceInfo) -> str:
    return f"{info.index}: {info.name} ({info.kind}; {info.driver})"


def plugins(arguments: Namespace) -> None:
    registry = installed()
    failures = registry.failures
    reports = [(plugin, _additions(plugin), failures.get(plugin.name)) for plugin in registry.plugins]
    if arguments.json:
        show_json([{"name": p.name, "origin": p.origin, "adds": adds, "error": error} for p, adds, error in reports])
        return
    rows = []
    for plugin, additions, error in reports:
        lines = [(kind, _some(names)) for kind, names in additions.items()] + ([("FAILED", error)] if error else [])
        rows += [(*(("", "") if n else (plugin.name, plugin.origin)), *line) for n, line in enumerate(lines)]
    show_table(["plugin", "from", "adds", ""], rows)


def _additions(plugin: Plugin) -> dict[str, list[str]]:
    def name_of(item: Any) -> str:
        return ".".join(filter(None, [getattr(item, "domain", ""), getattr(item, "name", repr(item))]))

    names = {hook.removeprefix("glinfer_"): sorted(set(map(name_of, plugin.adds(hook)))) for hook in HOOKS}
    return {kind: found for kind, found in names.items() if found}


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more (--json lists all)" if rest > 0 else "")
