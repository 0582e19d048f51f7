"""The functions at the top of the onnxruntime module."""

import logging
import random

from glinfer import __version__
from glinfer.ort._install import API_VERSION

PROVIDER = "GlinferExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_seed: int | None = None


def get_available_providers() -> list[str]:
    return [PROVIDER, CPU_PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    """Always "CPU". Clients take "GPU" to mean CUDA, and would then hand over pointers to CUDA's memory."""
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"ORT Build Info: glinfer {__version__}, standing in for onnxruntime {API_VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the `glinfer` logger, from 0 (verbose) to 4 (fatal)."""
    logging.getLogger("glinfer").setLevel(_LEVELS[min(max(severity, 0), len(_LEVELS) - 1)])


def set_seed(seed: int) -> None:
    """Make the random operators of each later session repeatable. The numbers are not onnxruntime's."""
    global _seed
    _seed = seed


def seeds() -> random.Random | None:
    return None if _seed is None else random.Random(_seed)


def _concerns_only_onnxruntime(*arguments: object, **keywords: object) -> None:
    """Accepted, and without effect."""


disable_telemetry_events = enable_telemetry_events = _concerns_only_onnxruntime
preload_dlls = set_default_logger_verbosity = set_global_thread_pool_sizes = _concerns_only_onnxruntime
