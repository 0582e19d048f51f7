"""Makes this package answer to onnxruntime's name."""

import os
import sys
import warnings
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

#: The release of onnxruntime whose interface this follows. Clients compare it.
API_VERSION = "1.30.0"
_CAPI_MODULES = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")


def install() -> None:
    """Make `import onnxruntime` give `glinfer.ort`. Call it before importing the code that uses onnxruntime."""
    ort, capi = sys.modules["glinfer.ort"], sys.modules["glinfer.ort.capi"]
    if sys.modules.get("onnxruntime") not in (None, ort):
        warnings.warn(
            "the real onnxruntime was imported before glinfer.ort.install(), and the code that imported it goes on "
            "using it: call install() first",
            RuntimeWarning,
            stacklevel=2,
        )
    # Clients such as Optimum import onnxruntime's Python tools, which are taken from the real package if it is there.
    if real := PathFinder.find_spec("onnxruntime"):
        ort.__path__ = [*dict.fromkeys([*ort.__path__, *(real.submodule_search_locations or ())])]
    sys.modules["onnxruntime"] = ort
    sys.modules["onnxruntime.capi"] = capi
    sys.modules.update({f"onnxruntime.capi.{name}": capi for name in _CAPI_MODULES})
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {API_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    """Answers `importlib.metadata.version("onnxruntime")`, by which clients decide whether it is there."""

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterator[metadata.Distribution]:
        if context is not None and context.name == "onnxruntime":
            yield _Distribution()
