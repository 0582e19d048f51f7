"""What the drivers share in finding GPUs: which one opens, and the figures for speed that no API reports."""

import logging
import os
import re
from collections.abc import Callable

from glinfer.backend import DeviceInfo, Worker, choose_device
from glinfer.errors import BackendError
from glinfer_opengl import enable_nvidias_cache, shared_device
from glinfer_wgpu_gl._runtime.driver import Driver
from glinfer_wgpu_gl._target import CPU_CORES

_log = logging.getLogger("glinfer")
#: Under a second on a slow GPU of each kind, so that a desktop's watchdog stays quiet.
_SUBMISSION_FLOPS = {"discrete": 1 << 38, "integrated": 1 << 36, "software": 1 << 36}
_TYPICAL_CORES = {"discrete": 112, "integrated": 16, "software": CPU_CORES}
#: Register budgets, by a word in a GPU's identity. Others have none, and get the kernels that were tuned on NVIDIA's.
_REGISTERS = {
    "intel": 64,  # a hardware thread's 128 registers of 32 bytes, shared by 16 invocations
    "amd|ati|radeon": 256,
}


def typical_limits(vendor: str, info: DeviceInfo) -> dict[str, int]:
    """Some fields of a GPU's `Limits`, from its vendor's name and its description."""
    limits = {"cores": _TYPICAL_CORES[info.kind], "submission_flops": _SUBMISSION_FLOPS[info.kind]}
    # Under a layer such as Zink or Direct3D 12, the vendor is the layer's or empty, and only the name tells.
    identity = "" if info.kind == "software" else f"{vendor} {info.name}".lower()
    for words, registers in _REGISTERS.items():
        if re.search(rf"\b({words})\b", identity):
            return limits | {"registers": registers}
    return limits


def prepare_to_load_drivers() -> None:
    """Set the variables that Vulkan's drivers read once, as they load."""
    enable_nvidias_cache()
    if "XDG_RUNTIME_DIR" not in os.environ:
        # Mesa's layer that orders devices by display would look for Wayland, and print errors that are none.
        os.environ.setdefault("NODEVICE_SELECT", "1")


class Candidates:
    """The adapters of an API that lists them without opening them. One that will not open gives way to the next."""

    def __init__(
        self, backend: str, capable: Callable[[], list[DeviceInfo]], create: Callable[[int, Worker], Driver], cure: str
    ) -> None:
        self._backend, self._capable, self._create, self._cure = backend, capable, create, cure
        #: The adapters that failed the last time that they were opened, which are not listed.
        self._failed: set[int] = set()

    def devices(self) -> list[DeviceInfo]:
        if found := [info for info in self._capable() if info.index not in self._failed]:
            return found
        raise BackendError(f"the backend {self._backend} cannot open: none of its adapters would open. {self._cure}")

    def open(self, wanted: int | str | None) -> Driver:
        """The driver on the best adapter that opens, among those that `wanted` names."""
        candidates, reasons = self._capable(), []
        info = choose_device(candidates, wanted)
        while True:
            try:
                driver = shared_device(self._backend, info.index, self._create)
            except BackendError as error:
                self._failed.add(info.index)
                candidates.remove(info)
                reasons.append(str(error))
                try:
                    info = choose_device(candidates, wanted)
                except BackendError:
                    raise BackendError(f"the backend {self._backend} cannot open: {'; '.join(reasons)}") from error
                _log.warning("%s. Trying %s (%s)", error, info.name, info.driver)
            else:
                self._failed.discard(info.index)
                return driver
