"""The recorded outcome of each case on each backend, and the reasons for those that fail."""

import csv
import re
import tomllib
from pathlib import Path

BACKENDS = ("numpy", "gl", "wgpu", "gl33", "webgl2", "webgl1")
#: Backends that must have the outcomes of another, since they run its kernels on its driver.
RECORDED_AS = {"gles": "gl", "vulkan": "gl"}
#: The release of onnx whose cases were recorded.
ONNX_RELEASE = "1.24"

_RESULTS = Path(__file__).with_name("results.csv")
FAILURES = tomllib.loads(Path(__file__).with_name("failures.toml").read_text(encoding="utf-8"))["failure"]


def read_results():
    """For each case, its `operator` and its outcome on each backend."""
    with _RESULTS.open(newline="", encoding="utf-8") as file:
        return {row.pop("case"): row for row in csv.DictReader(file)}


def write_results(results):
    with _RESULTS.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["case", "operator", *BACKENDS], lineterminator="\n")
        writer.writeheader()
        writer.writerows({"case": name, **row} for name, row in sorted(results.items()))


def failure_of(name, backend):
    """The entry of failures.toml that covers a case on a backend, or None."""
    covering = (f for f in FAILURES if re.fullmatch(f["cases"], name) and backend in f.get("backends", BACKENDS))
    return next(covering, None)
