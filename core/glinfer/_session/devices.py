"""Opens the device that a session asks for, or else the best one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from glinfer import _extras
from glinfer._registry import Registry
from glinfer.backend import Backend, Device, DeviceInfo, choose_device
from glinfer.backend.forks import FORK_ADVICE
from glinfer.errors import BackendError, GlinferError, InputError

#: Like "auto", but it takes a software renderer before NumPy. It is for the diagnostics that examine shaders.
AUTO_WITH_SHADERS = "auto with shaders"
#: The kinds of device, best first. NumPy is several times faster than a software renderer.
_FASTEST_FIRST = ("discrete", "integrated", "host", "software")
_SHADERS_FIRST = ("discrete", "integrated", "software", "host")
_warned: set[str] = set()


def open_device(
    registry: Registry, name: str, options: Mapping[str, Any], extra: Collection[str], host_fallback: bool
) -> Device:
    """`extra` names those of the options that only some backends take."""
    options = {**options, "layouts": registry.layouts}
    if name in ("auto", AUTO_WITH_SHADERS):
        wants_shaders = name == AUTO_WITH_SHADERS or not host_fallback or options["device"] is not None
        return _Search(registry, options, extra).open(
            _SHADERS_FIRST if wants_shaders else _FASTEST_FIRST, host_fallback
        )
    backend = registry.backends.get(name)
    if backend is None:
        message = f"there is no backend {name!r}: the backends here are auto, {', '.join(registry.backends)}"
        if registry.blocked or not all(map(_extras.installed_version, _extras.gpu_distributions())):
            message += f". If it is a GPU backend, it is not installed: run {_extras.how_to_install_gpu_backends()}"
        if registry.blocked:
            message += f", and do not block it (block_plugins has {', '.join(sorted(registry.blocked))})"
        raise BackendError(registry.explain(message))
    if unknown := [option for option in extra if option not in backend.options]:
        own = f"its own options are {', '.join(backend.options)}" if backend.options else "it has none of its own"
        raise InputError(f"the backend {name!r} does not take the option {', '.join(unknown)}: {own}")
    return _open(backend, options)


def _open(backend: Backend, options: Mapping[str, Any]) -> Device:
    try:
        return backend.open(options)
    except GlinferError:
        raise
    except Exception as error:
        raise BackendError(f"the backend {backend.name!r} failed to open: {error!r}") from error


class _Search:
    """The choice of "auto": it tries the devices of all the backends, best first, until one opens."""

    def __init__(self, registry: Registry, options: Mapping[str, Any], extra: Collection[str]) -> None:
        self._registry, self._options = registry, options
        automatic = [backend for backend in registry.backends.values() if backend.priority is not None]
        self._backends = [backend for backend in automatic if all(option in backend.options for option in extra)]
        self._backends.sort(key=lambda backend: -(backend.priority or 0))
        if extra and not self._backends:
            takers = "; ".join(
                f"{b.name} takes {', '.join(b.options)}" for b in registry.backends.values() if b.options
            )
            raise InputError(
                registry.explain(f"no backend takes the option {' with '.join(extra)} ({takers or 'none'})")
            )
        self._narrowed = bool(extra)
        #: Why each backend that was passed over did not serve.
        self._reasons: dict[str, str] = {}

    def open(self, kinds: Sequence[str], host_fallback: bool) -> Device:
        if self._narrowed and len(self._backends) == 1:
            # Such an option may bring its own device, which the backend would not list.
            return _open(self._backends[0], self._options)
        for backend, info in self._candidates(kinds):
            if info.kind == "host" and not host_fallback:
                raise BackendError(f"no GPU could be opened, and host_fallback is False. {self._cure()}")
            try:
                device = _open(backend, {**self._options, "device": info.index})
            except InputError:
                raise  # a bad option is the caller's to mend, and must not choose the device
            except GlinferError as error:
                self._pass_over(backend, error)
                continue
            if info.kind in ("software", "host") and self._options["device"] is None and info.kind not in _warned:
                _warned.add(info.kind)
                _warn(f"glinfer found no GPU, and runs slowly on {info.name} ({backend.name}). {self._cure(1)}")
            return device
        raise BackendError(f"no device could be opened. {self._cure()}")

    def _candidates(self, kinds: Sequence[str]) -> Iterator[tuple[Backend, DeviceInfo]]:
        """The devices in the order of `kinds`. A discrete GPU comes before the next backend's library is loaded."""
        lesser = []
        for backend in self._backends:
            for info in self._devices(backend):
                if info.kind == "discrete":
                    yield backend, info
                else:
                    lesser.append((backend, info))
        yield from sorted(lesser, key=lambda candidate: kinds.index(candidate[1].kind))

    def _devices(self, backend: Backend) -> list[DeviceInfo]:
        wanted = self._options["device"]
        try:
            devices = list(backend.devices())
            return devices if wanted is None else [choose_device(devices, wanted)]
        except Exception as error:  # a plugin's probe must not keep the others from being tried
            self._pass_over(backend, error)
            return []

    def _pass_over(self, backend: Backend, error: Exception) -> None:
        if FORK_ADVICE in str(error):
            raise error  # the next backend shares the driver that the fork broke, and numpy would hide the mistake
        self._reasons[backend.name] = str(error) if isinstance(error, GlinferError) else repr(error)

    def _cure(self, reasons_shown: int | None = None) -> str:
        if self._registry.backends.keys() - {"numpy"}:
            cure = "Install your GPU's driver; `glinfer doctor` says what is missing"
        else:
            cure = f"Add the GPU backends with {_extras.how_to_install_gpu_backends()}"
        reasons = [f"{name}: {why}" for name, why in self._reasons.items()]
        return self._registry.explain(". ".join([cure, *reasons[:reasons_shown]]))


def _warn(message: str) -> None:
    """Warn at the line that called into glinfer."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__package__")).partition(".")[0] == "glinfer":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
