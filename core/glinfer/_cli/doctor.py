"""`glinfer doctor`: tests each backend, and reports what a bug report needs and what to install."""

import os
import platform
import sys
from argparse import Namespace
from typing import Any

from glinfer import _extras
from glinfer._cli.self_test import SelfTest
from glinfer._cli.system import describe, devices_of
from glinfer._cli.terminal import one_line, say, show_json
from glinfer._registry import installed
from glinfer.backend import Backend, DeviceInfo
from glinfer.errors import GlinferError

_DRIVER_VARIABLES = ("GLINFER_", "MESA_", "LIBGL_", "EGL_", "__EGL_", "__GLX_", "VK_")
_DRIVER_ADVICE = {
    "linux": "Install your GPU's driver. On Debian and Ubuntu, Intel and AMD need: apt install libegl1 libgl1 libgles2"
    " libgl1-mesa-dri libvulkan1 mesa-vulkan-drivers. NVIDIA needs its own driver with libegl1 and libvulkan1, and in"
    " a container NVIDIA_DRIVER_CAPABILITIES=all.",
    "win32": "Install the driver from your GPU's maker: Intel, AMD, NVIDIA or Qualcomm. A virtual machine or a remote"
    " desktop may hide the GPU.",
    "darwin": "The GPU's driver is part of macOS, so update that. A virtual machine may hide the GPU.",
}


def doctor(arguments: Namespace) -> None:
    registry, test = installed(), SelfTest()
    backends = [_examine(backend, test) for backend in registry.backends.values()]
    plugins = [plugin.origin for plugin in registry.plugins if not plugin.built_in]
    libraries = _requirements(*_extras.gpu_distributions())
    distributions = ["glinfer", *_requirements("glinfer"), "onnxruntime", *plugins, *libraries]
    versions = {name: _extras.installed_version(name) or "not installed" for name in distributions}
    system = {"platform": platform.platform(), "python": platform.python_version(), **versions}
    prefixes = (*_DRIVER_VARIABLES, *(f"{name.upper()}_" for name in libraries))
    environment = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    failures, advice = registry.failures, _advice(backends)
    if arguments.json:
        parts = {"system": system, "environment": environment, "backends": backends}
        show_json({**parts, "plugin_failures": failures, "advice": advice})
        return
    # Plain lines, which survive being pasted and need nothing installed.
    sections = {"system": system, "environment": environment, "broken plugins": failures}
    for report in backends:
        found = {f"device {info.index}": describe(info).partition(" ")[2] for info in report["devices"]}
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


def _requirements(*distributions: str) -> list[str]:
    return [name for one in distributions for name in _extras.requirements(one).get(None, ())]


def _examine(backend: Backend, test: SelfTest) -> dict[str, Any]:
    """A backend's devices, and the limits of its best one and how that did in the self-test."""
    infos, error = devices_of(backend)
    limits = {}
    try:
        if not error:
            with test.open(backend.name) as session:
                device = session._context.device
                limits = device.call(device.describe)
                if wrong := test.wrong_outputs(session):
                    error = f"wrong results on {session.device.name}: {', '.join(wrong)}"
    except GlinferError as failure:
        error = one_line(failure)
    return {"backend": backend.name, "devices": infos, "limits": limits, "error": error}


def _advice(backends: list[dict[str, Any]]) -> str:
    def gpus_of(reports: list[dict[str, Any]]) -> list[DeviceInfo]:
        return [info for report in reports for info in report["devices"] if info.kind in ("discrete", "integrated")]

    if gpus := gpus_of([report for report in backends if not report["error"]]):
        return f"Ready: {gpus[0].name} works through {', '.join(dict.fromkeys(info.backend for info in gpus))}."
    if gpus := gpus_of(backends):
        return f"{gpus[0].name} failed the self-test. Update its driver, and if it still fails, report this output."
    if all(report["backend"] == "numpy" for report in backends):
        return f"No GPU backend is installed. Run {_extras.how_to_install_gpu_backends()}."
    cure = _DRIVER_ADVICE.get(sys.platform, "Install your GPU's driver.")
    return f"No GPU was found, so models run slowly on the CPU. {cure}"
