"""Opens the device that a session asks for, or else the best one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from glinfer._registry import Registry
from glinfer.backend import Backend, Device, DeviceInfo, choose_device
from glinfer.backend.forks import FORK_ADVICE
from glinfer.errors import BackendError, GlinferError, InputError

_KINDS = ("discrete", "integrated", "software", "host")
_GPU_BACKENDS = frozenset({"gl", "gles", "wgpu", "webgl", "webgl1", "webgl2", "gl33"})
_INSTALL = 'pip install ".[gl]" in a checkout of glinfer'
_warned: set[str] = set()


def open_device(
    registry: Registry, name: str, options: Mapping[str, Any], extra: Collection[str], host_fallback: bool
) -> Device:
    """`extra` names those of the options that only some backends take."""
    options = {**options, "layouts": registry.layouts}
    if name == "auto":
        return _Search(registry, options, extra).open(host_fallback)
    backend = registry.backends.get(name)
    if backend is None:
        choices = f"the backends here are auto, {', '.join(registry.backends)}"
        if name in _GPU_BACKENDS:
            raise BackendError(
                registry.explain(f"the backend {name!r} is not installed: run {_INSTALL}. Now {choices}")
            )
        raise BackendError(registry.explain(f"there is no backend {name!r}: {choices}"))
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

    def open(self, host_fallback: bool) -> Device:
        if self._narrowed and len(self._backends) == 1:
            # Such an option may bring its own device, which the backend would not list.
            return _open(self._backends[0], self._options)
        for backend, info in self._candidates():
            if info.kind == "host" and not host_fallback:
                raise BackendError(f"no GPU could be opened, and host_fallback is False. {self._cure()}")
            try:
                device = _open(backend, {**self._options, "device": info.index})
            except BackendError as error:
                self._pass_over(backend, error)
                continue
            if info.kind in ("software", "host") and self._options["device"] is None and info.kind not in _warned:
                _warned.add(info.kind)
                _warn(f"glinfer found no GPU, and runs slowly on {info.name} ({backend.name}). {self._cure(1)}")
            return device
        raise BackendError(f"no device could be opened. {self._cure()}")

    def _candidates(self) -> Iterator[tuple[Backend, DeviceInfo]]:
        """Best first. Nothing beats a discrete GPU, so it is offered before the next backend's library is loaded."""
        lesser = []
        for backend in self._backends:
            for info in self._devices(backend):
                if info.kind == "discrete":
                    yield backend, info
                else:
                    lesser.append((backend, info))
        yield from sorted(lesser, key=lambda candidate: _KINDS.index(candidate[1].kind))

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
        if _GPU_BACKENDS & self._registry.backends.keys():
            cure = "Install your GPU's driver; `glinfer doctor` says what is missing"
        else:
            cure = f"Add the GPU backends with {_INSTALL}"
        reasons = [f"{name}: {why}" for name, why in self._reasons.items()]
        return self._registry.explain(". ".join([cure, *reasons[:reasons_shown]]))


def _warn(message: str) -> None:
    """Warn at the line that called into glinfer."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__package__")).partition(".")[0] == "glinfer":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
