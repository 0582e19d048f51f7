"""Times exported models against onnxruntime-web's WebGL backend, in turns, in one headless Chromium.

The models must have fixed shapes and float32 inputs. It needs npm, to fetch onnxruntime-web.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.chromium import RENDERERS, run_module

PEER = "onnxruntime-web@1.31.1"
TOLERANCE = 1e-4


def fetch_peer(folder: Path) -> None:
    archive = subprocess.check_output(["npm", "pack", "--silent", PEER], cwd=folder, text=True).strip()
    subprocess.check_call(["tar", "xf", archive, "--strip-components=2", "package/dist/ort.webgl.mjs"], cwd=folder)


def compare(model: Path, target: str, folder: Path, renderer: str, runs: int) -> None:
    oracle = onnxruntime.InferenceSession(model)
    rng = np.random.default_rng(0)
    feeds = {x.name: rng.standard_normal(x.shape, dtype=np.float32) for x in oracle.get_inputs()}
    output = oracle.get_outputs()[0].name
    want = oracle.run([output], feeds)[0].ravel()
    files = {}
    for number, (name, array) in enumerate(feeds.items()):
        array.tofile(folder / f"input{number}.bin")
        files[name] = {"file": f"input{number}.bin", "dims": array.shape}
    shutil.copy(model, folder / "model.onnx")
    export = [sys.executable, "-m", "glinfer", "export", model, "--target", target, "-o", folder / "model"]
    subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
    job = {"name": "model", "target": target, "feeds": files, "output": output, "runs": runs}
    report = run_module(folder, Path(__file__).with_suffix(".mjs"), job, renderer, timeout=3600)

    print(f"{model.name}, {target}, {report['renderer']}, load average {os.getloadavg()[0]:.1f}")
    medians = {}
    for label, result in report["results"].items():
        if "failure" in result:
            print(f"  {label:28} failed: {result['failure']!r}")
            continue
        first, *warm = result["times"]
        error = np.linalg.norm(np.array(result["output"], float) - want) / np.linalg.norm(want)
        if label == "glinfer" and not error <= TOLERANCE:
            raise SystemExit(f"the export's result is wrong: its relative error is {error:.1e}")
        medians[label] = statistics.median(warm)
        spread = f"{min(warm):.0f} to {max(warm):.0f}"
        print(f"  {label:28} {medians[label]:8.1f} ms ({spread}), first run {first:.0f} ms, error {error:.1e}")
    ours = medians.pop("glinfer")
    if medians:
        print(f"  glinfer is {min(medians.values()) / ours:.2f} times as fast as the better setting", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--target", choices=("webgl1", "webgl2"), action="append", help="default: both")
    parser.add_argument("--renderer", choices=RENDERERS, default="system")
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fetch_peer(Path(folder))
        for model in arguments.models:
            for target in arguments.target or ("webgl2", "webgl1"):
                compare(model, target, Path(folder), arguments.renderer, arguments.runs)


if __name__ == "__main__":
    main()
