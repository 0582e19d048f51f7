"""Times glinfer against its peers on one GPU, in one run, and writes the tables and the chart of the docs.

Needs torch (with CUDA), torchvision, transformers, onnxruntime, onnxruntime-ep-webgpu, cyllama-vulkan, gguf and
matplotlib.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import decoders
import generation
import measurements
import networks
import pipelines
import ranges
import report
from engines import ENGINES

_SPAWN = multiprocessing.get_context("spawn")
_PEERS = "webgpu", "webgpu-capture", "torch-graph"
#: For each part that times cases, those cases and the engines that run them.
_CASES = {
    "main": (networks.MAIN_CASES, ("vulkan", "gl", "wgpu", *_PEERS)),
    "other": (networks.OTHER_CASES, ("vulkan", "gl", *_PEERS)),
    "float16": (networks.HALF_CASES, ("vulkan", "gl", "webgpu", "torch-graph")),
    "int8": (networks.INT8_CASES, ("vulkan", "gl")),
}
_PARTS = (*_CASES, "product", "pipelines", "ranges", "decode", "start")
_ENGINES = [*ENGINES, "cpu", "llama.cpp"]


def outcome(future: Future) -> dict:
    try:
        return future.result()
    except Exception as error:  # a peer that cannot run a case is reported, and the rest goes on
        return {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def isolated(function, *arguments) -> dict:
    """Run in a new process, so that engines share no driver state, and a crash loses only one figure."""
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return outcome(process.submit(function, *arguments))


def time_cases(module, engine: str, cases: list, folder: Path, jobs: int) -> dict:
    """Each case has a process. `jobs` of them load side by side, and are then timed one by one while the rest sleep."""
    results = {}
    for start in range(0, len(cases), jobs):
        with contextlib.ExitStack() as stack:
            processes = {case: stack.enter_context(ProcessPoolExecutor(1, _SPAWN)) for case in cases[start:][:jobs]}
            loading = [process.submit(module.prepare, engine, case, folder) for case, process in processes.items()]
            warming = 1.2  # seconds, in which an idle card's clocks rise
            for (case, process), failure in zip(processes.items(), list(map(outcome, loading)), strict=True):
                results[str(case)] = failure or outcome(process.submit(module.warm_run, engine, case, folder, warming))
                warming = 0.15
            for process in processes.values():
                process.shutdown(wait=False)
    return results


def two_starts(engine: str, model: networks.Case | str, folder: Path) -> list[dict]:
    """The very first start, with empty caches, and the next."""
    with empty_caches():
        return [isolated(measurements.first_result, engine, model, folder) for _ in range(2)]


@contextlib.contextmanager
def empty_caches():
    variables = ("XDG_CACHE_HOME", "GLINFER_CACHE_DIR")
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, dict.fromkeys(variables, empty)):
        yield


def make_models(cases: list[networks.Case], decoder_files: list[Path], folder: Path) -> None:
    """Make what is missing in the folder: the models, and their results in float32."""
    forms = {case.network: {x.form for x in cases if x.network == case.network} for case in cases}
    writers = {".onnx": decoders.write_onnx, ".gguf": decoders.write_gguf}
    with ProcessPoolExecutor(mp_context=_SPAWN) as pool:
        jobs = [pool.submit(writers[x.suffix], decoders.SIZES[x.stem], x) for x in decoder_files if not x.exists()]
        list(pool.map(networks.export, forms, forms.values(), [folder] * len(forms)))
        missing = {case.reference(folder): case for case in cases if not case.reference(folder).exists()}
        for job in jobs + [pool.submit(measurements.save_reference, case, folder) for case in missing.values()]:
            job.result()


def measure(parts: list[str], chosen: list[str], folder: Path, jobs: int, save) -> None:
    def among(part: str, *names: str) -> list[str]:
        return [name for name in names if name in chosen and part in parts]

    cases = [case for part in parts for case in _CASES.get(part, ((), ()))[0]]
    suffixes = [".onnx"] * bool({"start", "decode"} & set(parts)) + [".gguf"] * len(among("decode", "llama.cpp"))
    files = [folder / f"{name}{suffix}" for name in decoders.SIZES for suffix in suffixes]
    make_models(cases + networks.START_CASES * bool({"start", "pipelines", "ranges"} & set(parts)), files, folder)
    # First, so that the trial of the matrix units has the GPU to itself.
    for engine in among("product", "vulkan", "gl", "wgpu", "torch-graph"):
        save("product", engine, {x: isolated(measurements.square_product, engine, x) for x in ("float32", "float16")})
    for engine in chosen:
        wanted = dict.fromkeys(
            case for part, (own, engines) in _CASES.items() if engine in among(part, *engines) for case in own
        )
        if wanted:
            save("cases", engine, time_cases(measurements, engine, list(wanted), folder, jobs))
    for engine in among("pipelines", "vulkan", "gl", "webgpu", "cpu"):
        save("pipelines", engine, time_cases(pipelines, engine, list(pipelines.CASES), folder, jobs))
    for engine in among("ranges", "vulkan"):
        save("ranges", engine, time_cases(ranges, engine, list(ranges.CASES), folder, jobs))
    for engine in among("decode", "vulkan", "llama.cpp", "webgpu", "gl", "wgpu"):
        with empty_caches():
            save("decode", engine, {x: isolated(generation.measure, engine, x, folder) for x in decoders.SIZES})
    for engine in among("start", "vulkan", "webgpu"):
        save("start", engine, {str(x): two_starts(engine, x, folder) for x in (*networks.START_CASES, *decoders.SIZES)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--engines", nargs="+", choices=_ENGINES, default=_ENGINES)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to keep loaded at once")
    parser.add_argument(
        "--models",
        type=Path,
        help="keep the exported models in this folder, and use those there. Put a Piper voice there as piper.onnx",
    )
    parser.add_argument("--output", type=Path, default=report.DOCS, help="where speed.json and the report go")
    options = parser.parse_args()
    results, start = dict[str, dict](), time.monotonic()

    def save(part: str, engine: str, figures: object) -> None:
        results.setdefault(part, {})[engine] = figures
        (options.output / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"measured {part} on {engine}, at {time.monotonic() - start:.0f} s", flush=True)

    save("machine", "versions", measurements.versions())
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        folder.mkdir(exist_ok=True)
        measure(options.parts, options.engines, folder, options.jobs, save)
    report.write(results, options.output)


if __name__ == "__main__":
    main()
