"""The subcommands that describe this installation."""

import contextlib
import os
import platform
from argparse import Namespace
from importlib import metadata
from typing import Any

import numpy as np
import onnx.parser

from glinfer._cli.terminal import one_line, say, show_json, show_table
from glinfer._registry import HOOKS, Plugin, installed
from glinfer._session import InferenceSession
from glinfer.backend import Backend, DeviceInfo
from glinfer.errors import GlinferError

_LIBRARIES = ("glinfer", "numpy", "onnx", "moderngl", "wgpu", "PyOpenGL", "onnxruntime")
_DRIVER_VARIABLES = ("GLINFER_", "MESA_", "LIBGL_", "EGL_", "__EGL_", "__GLX_", "VK_", "WGPU_", "PYOPENGL_")
_NAMES_SHOWN = 12
_SELF_TEST = """
<ir_version: 10, opset_import: ["": 18]>
square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }
"""


def devices(arguments: Namespace) -> None:
    found = {name: _devices_of(backend) for name, backend in installed().backends.items()}
    if arguments.json:
        show_json([{"backend": name, "devices": infos, "error": error} for name, (infos, error) in found.items()])
        return
    width = max(map(len, found))
    for name, (infos, error) in found.items():
        for line in [f"unavailable: {error}"] if error else map(_describe, infos):
            say(f"{name:{width}}  {line}")


def _devices_of(backend: Backend) -> tuple[list[DeviceInfo], str | None]:
    try:
        infos = list(backend.devices())
    except Exception as error:  # one plugin's fault must not hide the others' devices
        return [], one_line(error if isinstance(error, GlinferError) else repr(error))
    return infos, None if infos else "it found no device"


def _describe(info: DeviceInfo) -> str:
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


def doctor(arguments: Namespace) -> None:
    registry = installed()
    backends = [_examine(backend) for backend in registry.backends.values()]
    distributions = [*_LIBRARIES, *(plugin.origin for plugin in registry.plugins if not plugin.built_in)]
    system = {"platform": platform.platform(), "python": platform.python_version(), **_versions(distributions)}
    environment = {name: value for name, value in os.environ.items() if name.startswith(_DRIVER_VARIABLES)}
    failures, advice = registry.failures, _advice(backends)
    if arguments.json:
        parts = {"system": system, "environment": environment, "backends": backends}
        show_json({**parts, "plugin_failures": failures, "advice": advice})
        return
    # Plain lines, which survive being pasted and need nothing installed.
    sections = {"system": system, "environment": environment, "broken plugins": failures}
    for report in backends:
        found = {f"device {info.index}": _describe(info).partition(" ")[2] for info in report["devices"]}
        sections[f"backend {report['backend']}"] = {
            "self-test": report["error"] or "passed",
            **found,
            **report["limits"],
        }
    for title, facts in sections.items():
        if facts:
            say(title)
        for name, value in facts.items():
            say(f"  {name}: {value}")
    say(advice)


def _versions(distributions: list[str]) -> dict[str, str]:
    versions = dict.fromkeys(distributions, "not installed")
    for name in versions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _examine(backend: Backend) -> dict[str, Any]:
    """A backend's devices, and the limits of its best one after it has run a small model."""
    infos, error = _devices_of(backend)
    limits = {}
    x = np.array([[1, 2], [3, -4]], np.float32)
    try:
        if not error:
            with InferenceSession(onnx.parser.parse_model(_SELF_TEST), backend.name, host_fallback=False) as session:
                device = session._context.device
                limits = device.call(device.describe)
                [y] = session.run(None, {"x": x})
                error = None if np.allclose(y, x @ x) else f"a product gave {y.tolist()}, not {(x @ x).tolist()}"
    except GlinferError as failure:
        error = one_line(failure)
    return {"backend": backend.name, "devices": infos, "limits": limits, "error": error}


def _advice(backends: list[dict[str, Any]]) -> str:
    working = [info for report in backends if not report["error"] for info in report["devices"]]
    if gpus := [info for info in working if info.kind in ("discrete", "integrated")]:
        return f"Ready: {gpus[0].name} works through {', '.join(dict.fromkeys(info.backend for info in gpus))}."
    if all(report["backend"] == "numpy" for report in backends):
        return 'No GPU backend is installed. In a checkout of glinfer, run: pip install ".[gl]"'
    return (
        "No GPU was found, so models run slowly on the CPU. Install your GPU's driver. On Debian and Ubuntu, Intel and"
        " AMD need: apt install libegl1 libgl1 libgles2 libgl1-mesa-dri libvulkan1 mesa-vulkan-drivers. NVIDIA needs"
        " its own driver with libegl1 and libvulkan1, and in a container NVIDIA_DRIVER_CAPABILITIES=all."
    )
