"""Times glinfer against its peers on one GPU, in one run, and writes the tables and the chart of the docs.

Needs torch (with CUDA), torchvision, transformers, onnxruntime, onnxruntime-ep-webgpu and matplotlib.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import measurements
import networks
import report
from engines import ENGINES

_SPAWN = multiprocessing.get_context("spawn")
_PARTS = ("start", "main", "other", "product", "decode")


def outcome(future: Future) -> dict:
    try:
        return future.result()
    except Exception as error:  # a peer that cannot run a case is reported, and the rest goes on
        return {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def isolated(function, *arguments) -> dict:
    """Run in a new process, so that engines share no driver state, and a crash loses only one figure."""
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return outcome(process.submit(function, *arguments))


def time_cases(engine: str, cases: list[networks.Case], folder: Path, jobs: int, timer=measurements.warm_run) -> dict:
    """Each case has a process. `jobs` of them load side by side, and are then timed one by one while the rest sleep."""
    results = {}
    for start in range(0, len(cases), jobs):
        with contextlib.ExitStack() as stack:
            processes = {case: stack.enter_context(ProcessPoolExecutor(1, _SPAWN)) for case in cases[start:][:jobs]}
            loading = [
                process.submit(measurements.prepare, engine, case, folder) for case, process in processes.items()
            ]
            warming = 1.2  # seconds, in which an idle card's clocks rise
            for (case, process), failure in zip(processes.items(), list(map(outcome, loading)), strict=True):
                results[str(case)] = failure or outcome(process.submit(timer, engine, case, folder, warming))
                warming = 0.15
            for process in processes.values():
                process.shutdown(wait=False)
    return results


def two_starts(engine: str, folder: Path) -> list[dict]:
    """The very first start, with empty caches, and the median of the next three."""
    variables = ("XDG_CACHE_HOME", "GLINFER_CACHE_DIR")
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, dict.fromkeys(variables, empty)):
        first, *later = (isolated(measurements.first_result, engine, folder) for _ in range(4))
    failures = [start for start in later if "failed" in start]
    return [first, failures[0] if failures else sorted(later, key=lambda start: start["seconds"])[1]]


def export_missing(names: set[str], folder: Path) -> None:
    missing = [name for name in names if not (folder / f"{name}.onnx").exists()]
    with ProcessPoolExecutor(mp_context=_SPAWN) as pool:
        list(pool.map(networks.export, missing, [folder] * len(missing)))


def measure(parts: list[str], chosen: list[str], folder: Path, jobs: int, save) -> None:
    cases = networks.MAIN_CASES * ("main" in parts) + networks.OTHER_CASES * ("other" in parts)
    export_missing({case.network for case in cases} | {"resnet50"} | ({"gpt2"} if "decode" in parts else set()), folder)

    def among(*names: str) -> list[str]:
        return [name for name in names if name in chosen]

    for engine in among("gl", "wgpu", "webgpu") * ("start" in parts):
        save("start", engine, two_starts(engine, folder))
    for engine in dict.fromkeys(["cpu", *chosen]) if cases else ():
        wanted = [case for case in cases if case in networks.MAIN_CASES or engine not in report.MAIN_ONLY]
        save("cases", engine, time_cases(engine, wanted, folder, jobs))
    for engine in among("gl", "wgpu", "torch") * ("product" in parts):
        save("product", engine, isolated(measurements.square_product, engine))
    for engine in ["cpu", *among("gl", "wgpu", "webgpu")] * ("decode" in parts):
        save("decode", engine, isolated(measurements.decoding, engine, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to keep loaded at once")
    parser.add_argument("--models", type=Path, help="keep the exported models in this folder, and use those there")
    parser.add_argument("--output", type=Path, default=report.DOCS, help="where speed.json and the report go")
    options = parser.parse_args()
    results: dict[str, dict] = {}

    def save(part: str, engine: str, figures: object) -> None:
        results.setdefault(part, {})[engine] = figures
        (options.output / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"measured {part} on {engine}", flush=True)

    save("machine", "versions", measurements.versions())
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        folder.mkdir(exist_ok=True)
        measure(options.parts, options.engines, folder, options.jobs, save)
    report.write(results, options.output)


if __name__ == "__main__":
    main()
