"""A GPU's driver does not survive a fork, since its threads stay behind. Any backend would hang in the child."""

import os
import re
from pathlib import Path

from glinfer.errors import BackendError

FORK_ADVICE = (
    "the GPU was opened before this process was forked, and cannot be used in the child: "
    'start workers with spawn, as in multiprocessing.get_context("spawn")'
)
_DRIVER = re.compile(rb"_dri\.so|/libgallium|/libvulkan_|/libnvidia-(egl|gl)core")
_FORKED_WITHOUT_EXEC = 0x40
_user: int | None = None


def refuse_fork() -> None:
    """Note that this process uses a GPU's driver, or raise if it was forked from one that did."""
    global _user
    if _user is None:
        _user = os.getppid() if _inherited_a_driver() else os.getpid()
    if _user != os.getpid():
        raise BackendError(FORK_ADVICE)


def _inherited_a_driver() -> bool:
    """Whether the application itself opened the GPU before it forked. Only Linux tells."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return bool(flags & _FORKED_WITHOUT_EXEC and _driver_mappings("self") & _driver_mappings(str(os.getppid())))
    except OSError:
        return False


def _driver_mappings(process: str) -> set[bytes]:
    return set(filter(_DRIVER.search, Path("/proc", process, "maps").read_bytes().splitlines()))
