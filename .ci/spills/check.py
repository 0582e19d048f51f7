"""Fails if a kernel of ResNet-50, MiniLM, a 4-bit decoder or a product spills registers, by Mesa's compilers.

.ci/drivers/compilers python .ci/spills/check.py [--no-budget] [GPU...]
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from glinfer_wgpu_gl._target import Features, MatrixShape
from support import architectures
from support.models import make_model
from support.named_gpus import planned_shaders, target_of
from support.quantized import levels

#: Each GPU's vendor, name and kind, as OpenGL gives them, by Mesa's name for its chip.
GPUS = {
    "intel:skl": ("Intel", "Mesa Intel(R) HD Graphics 530 (SKL GT2)", "integrated"),
    "intel:tgl": ("Intel", "Mesa Intel(R) Xe Graphics (TGL GT2)", "integrated"),
    "intel:dg2": ("Intel", "Mesa Intel(R) Arc(tm) A770 Graphics (DG2)", "discrete"),
    "amd:navi21": ("AMD", "AMD Radeon RX 6800 XT (radeonsi, navi21)", "discrete"),
    "amd:navi31": ("AMD", "AMD Radeon RX 7900 XTX (radeonsi, navi31)", "discrete"),
}
#: A GPU that has matrix units is planned for with those, and in half precision.
MATRIX_UNITS = {"amd:navi31": Features(32, True, (MatrixShape("float16", 16, 16, 16), MatrixShape("int8", 16, 16, 16)))}
#: The statistics of each vendor's compiler that count spills.
SPILLS = {"intel": ("Spill Count",), "amd": ("Spilled VGPRs", "Scratch size")}


def models():
    """Each model, with feeds that give it a plan of fixed sizes and then plans of symbolic ones."""
    for architecture in (architectures.resnet50, architectures.minilm_l6):
        model, feeds = architecture()
        for value in model.graph.input:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        yield model, [{name: x.repeat(batch, 0) for name, x in feeds.items()} for batch in (1, 32)]
    for sizes in ({"dtype": np.float32}, {"dtype": np.float16, "width": 4096}):  # heads of 64, and of 128
        model, feeds = architectures.decoder_4bit(**sizes)
        yield model, [feeds(new, past) for new, past in ((512, 0), (1, 512), (1, 513), (40, 514))]
    halves = {name: ("float16", shape) for name, shape in (("a", ["rows", 512]), ("b", [512, 1024]))}
    feeds = [{"a": np.ones((rows, 512), np.float16), "b": np.ones((512, 1024), np.float16)} for rows in (4096, 40)]
    yield make_model("y = MatMul(a, b)", halves), feeds
    weights, feeds = {"w": levels(768, 768, dtype=np.int8)}, [{"x": levels(rows, 768)} for rows in (512, 40)]
    yield make_model("y = MatMulInteger(x, w)", {"x": ("uint8", ["rows", 768])}, weights), feeds


def statistics(gpu, sources):
    """What a GPU's compiler says of each shader."""
    vendor, chip = gpu.split(":")
    settings = {
        "intel": {"INTEL_STUB_GPU_PLATFORM": chip, "LD_PRELOAD": os.environ["INTEL_SHIM"]},
        "amd": {"RADV_FORCE_FAMILY": chip},
    }[vendor]
    manifests = Path(os.environ["VULKAN_MANIFESTS"]).glob({"intel": "intel_icd*", "amd": "radeon_icd*"}[vendor])
    environment = os.environ | settings | {"VK_DRIVER_FILES": str(next(manifests)), "NODEVICE_SELECT": "1"}
    if gpu in MATRIX_UNITS:
        environment["SUBGROUP_SIZE"] = str(MATRIX_UNITS[gpu].subgroup_size)
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{n}.spv" for n in range(len(sources))]
        for source, path in zip(sources, paths, strict=True):
            command = ["glslang", "--quiet", "--target-env", "vulkan1.3", "--stdin", "-S", "comp", "-o", path]
            subprocess.run(command, input=source.encode(), check=True)
        lines = subprocess.check_output(["shader-statistics", *paths], env=environment).splitlines()
    return list(map(json.loads, lines))


def count_spills(gpu, with_budget):
    target, shaders = dataclasses.replace(target_of(*GPUS[gpu]), dialect="vulkan"), {}
    if gpu in MATRIX_UNITS:
        target = dataclasses.replace(target, features=MATRIX_UNITS[gpu], stores_halves=True)
    if not with_budget:
        target = dataclasses.replace(target, limits=dataclasses.replace(target.limits, registers=2**30))
    for model, all_feeds in models():
        shaders |= planned_shaders(target, model, all_feeds)
    spilling, widths = 0, Counter()
    for step, found in zip(shaders.values(), statistics(gpu, shaders), strict=True):
        widths[f"SIMD{found['Subgroup size']}", step.kernel.name] += 1
        if spills := {name: found[name] for name in SPILLS[gpu.partition(":")[0]] if found[name]}:
            spilling += 1
            print(f"  {step.kernel.name} of the shape {step.output.shape}: {spills}")
    on_units = sum("coopMatMulAdd" in source for source in shaders)
    print(f"{gpu}: {spilling} of {len(shaders)} kernels spill, and {on_units} are on matrix units")
    print("  " + ", ".join(f"{count} {kernel} at {width}" for (width, kernel), count in sorted(widths.items())))
    return spilling


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gpus", nargs="*", metavar="GPU", help=f"some of {', '.join(GPUS)} (default: all)")
    parser.add_argument("--no-budget", action="store_true", help="plan with no register budget, to see what it saves")
    arguments = parser.parse_args()
    if unknown := set(arguments.gpus) - GPUS.keys():
        parser.error(f"there is no GPU {min(unknown)}")
    sys.exit(sum(count_spills(gpu, not arguments.no_budget) for gpu in arguments.gpus or GPUS) > 0)
