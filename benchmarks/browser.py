"""Times exports against onnxruntime-web's WebGPU backend in headless Chromium, and prints the table of the docs.

Needs torch, torchvision, transformers and onnxruntime, and npm to fetch onnxruntime-web.
"""

import argparse
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import measurements
import networks
import numpy as np
from networks import Case
from report import table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.chromium import RENDERERS, run_module

PEER, PEER_VERSION = "onnxruntime-web", "1.31.1"
CASES = [
    Case("mobilenet_v2", 1, 224),
    Case("resnet50", 1, 224),
    Case("minilm_l6", 1, networks.TOKENS),
    Case("image_filter", 1, 640),
]
TARGETS = "webgpu", "webgl2"


def fetch_peer(folder: Path) -> None:
    if not (folder / "peer").exists():
        name = subprocess.check_output(["npm", "pack", "--silent", f"{PEER}@{PEER_VERSION}"], cwd=folder, text=True)
        with tarfile.open(folder / name.strip()) as archive:
            archive.extractall(folder / "unpacked", filter="data")
        shutil.move(folder / "unpacked/package/dist", folder / "peer")


def prepare(case: Case, folder: Path) -> dict:
    """Write a case's model, exports, inputs and right answer. Gives the feeds as the page takes them."""
    networks.export(case.network, set(), folder)
    measurements.save_reference(case, folder)
    feeds, shapes = {}, []
    for name, array in case.feeds().items():
        feeds[name] = {"file": f"{case.network}.{name}.bin", "type": str(array.dtype), "dims": array.shape}
        array.tofile(folder / feeds[name]["file"])
        shapes.append(f"--shape={name}={','.join(map(str, array.shape))}")
    for target in TARGETS:
        command = [sys.executable, "-m", "glinfer", "export", case.path(folder), "--target", target, *shapes]
        subprocess.run([*command, "-o", folder / f"{case.network}.{target}"], check=True, stdout=subprocess.DEVNULL)
    return feeds


def measure(engine: str, case: Case, feeds: dict, folder: Path, renderer: str) -> dict:
    """One engine on one case, in a browser of its own, with empty caches."""
    job = {"engine": engine, "network": case.network, "feeds": feeds, "sizes": {"batch": case.batch, "size": case.size}}
    result = run_module(folder, Path(__file__).with_suffix(".mjs"), job, renderer, timeout=900)
    error = measurements.relative_error(np.array(result.pop("output")), np.load(case.reference(folder)).ravel())
    if engine in TARGETS and not error <= measurements.TOLERANCE:
        raise SystemExit(f"{case} is wrong on {engine}: its relative error is {error:.1e}")
    return result | {"error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--renderer", choices=RENDERERS, default="gpu")
    parser.add_argument("--models", type=Path, help="keep the models in this folder, and use those there")
    options = parser.parse_args()
    rows, ratios = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        folder.mkdir(exist_ok=True)
        fetch_peer(folder)
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            all_feeds = list(pool.map(prepare, CASES, [folder] * len(CASES)))
        for case, feeds in zip(CASES, all_feeds, strict=True):
            ours, webgl, peer = results = [measure(x, case, feeds, folder, options.renderer) for x in (*TARGETS, PEER)]
            ratios.append(peer["ms"] / ours["ms"])
            times, firsts = [f"{x['ms']:.1f}" for x in results], [f"{x['first'] / 1e3:.2f}" for x in results]
            rows.append([str(case), *times, f"{ratios[-1]:.2f}", *firsts, f"{max(ours['error'], webgl['error']):.0e}"])
            print(*rows[-1], file=sys.stderr, flush=True)
    names = [*(f"`{target}`" for target in TARGETS), PEER]
    header = ["case", *(f"{x}, ms" for x in names), f"{PEER} / `webgpu`", *(f"{x}, first s" for x in names), "error"]
    print(
        f"{ours['browser']}\n\n{table(header, rows)}\n\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
