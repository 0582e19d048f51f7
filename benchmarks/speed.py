"""Times glinfer against its peers on one GPU, in one run, and writes the table and the chart of the docs.

Needs torch (with CUDA), torchvision, transformers, onnxruntime, onnxruntime-ep-webgpu and matplotlib.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import measurements
import networks
from engines import ENGINES

_SPAWN = multiprocessing.get_context("spawn")
_PARTS = ("start", "main", "other", "product", "decode")


def isolated(function, *arguments) -> dict:
    """Run in a new process, so that engines share no driver state, and a crash loses only one figure."""
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except Exception as error:
            return {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def measure(parts: list[str], chosen: list[str], folder: Path, save) -> None:
    cases = networks.MAIN_CASES * ("main" in parts) + networks.OTHER_CASES * ("other" in parts)
    needed = {case.network for case in cases} | {"resnet50"} | ({"gpt2"} if "decode" in parts else set())
    missing = [name for name in needed if not (folder / f"{name}.onnx").exists()]
    with ProcessPoolExecutor(mp_context=_SPAWN) as pool:
        list(pool.map(networks.export, missing, [folder] * len(missing)))

    def among(*names: str) -> list[str]:
        return [name for name in names if name in chosen]

    for engine in among("gl", "wgpu", "webgpu") * ("start" in parts):
        with tempfile.TemporaryDirectory() as empty:
            caches = ("GLINFER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")
            before = dict(os.environ)
            os.environ.update(dict.fromkeys(caches, empty))
            save("start", engine, [isolated(measurements.first_result, engine, folder) for _ in ("cold", "again")])
            os.environ.clear()
            os.environ.update(before)
    for family in (["cpu"], *map(among, ("gl", "wgpu", "webgpu", "webgpu-capture")), among("torch", "torch-graph")):
        if family and cases:
            for engine, results in isolated(measurements.warm_runs, family, cases, folder).items():
                save("cases", engine, results)
    for engine in among("gl-float16") * ("main" in parts):
        save("cases", engine, isolated(measurements.warm_runs, [engine], networks.MAIN_CASES, folder).get(engine))
    for engine in among("gl", "wgpu", "torch") * ("product" in parts):
        save("product", engine, isolated(measurements.square_product, engine))
    for engine in ["cpu", *among("gl", "wgpu", "webgpu")] * ("decode" in parts):
        save("decode", engine, isolated(measurements.decoding, engine, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--models", type=Path, help="keep the exported models in this folder, and use those there")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent.parent / "docs")
    options = parser.parse_args()
    results: dict[str, dict] = {}

    def save(part: str, engine: str, figures: object) -> None:
        results.setdefault(part, {})[engine] = figures
        (options.output / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"measured {part} on {engine}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        folder.mkdir(exist_ok=True)
        measure(options.parts, options.engines, folder, save)


if __name__ == "__main__":
    main()
