"""Turns onnxruntime's execution providers into the keywords of `glinfer.InferenceSession`."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from glinfer.errors import BackendError
from glinfer.ort._devices import default_backend, numbered_devices
from glinfer.ort._module import CPU_PROVIDER, PROVIDER

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None


def own_options(providers: Providers, provider_options: ProviderOptions) -> dict[str, Any]:
    """The options of glinfer's provider. Of any other's, only the `device_id` of the first counts."""
    given: dict[str, Mapping[str, Any]] = {}
    separate = itertools.chain(provider_options or (), itertools.repeat({}))
    for provider, apart in zip(providers or (), separate, strict=False):
        given.update([(provider, apart) if isinstance(provider, str) else (provider[0], provider[1])])
    if PROVIDER in given:
        options = dict(given[PROVIDER] or {})
        number = options.pop("device_id", 0)
        return options if "device" in options else options | _device(options.get("backend"), number)
    first = next((options or {} for name, options in given.items() if name != CPU_PROVIDER), {})
    try:
        return _device(None, first.get("device_id", 0))
    except BackendError as error:  # as onnxruntime falls back from a provider that fails
        warnings.warn(f"{error}. The best device is used", RuntimeWarning, stacklevel=3)
        return {}


def _device(backend: str | None, device_id: object) -> dict[str, Any]:
    if str(device_id) == "0":
        return {}
    devices = {str(number): info for number, info in enumerate(numbered_devices(backend or default_backend()))}
    if (info := devices.get(str(device_id))) is None:
        listed = "; ".join(f"{number}: {info.name}" for number, info in devices.items())
        raise BackendError(f"there is no device_id {device_id!r}: the devices are {listed or 'none'}")
    return {"backend": info.backend, "device": info.index}
