"""A GPU's register budget: the lookup by its identity, and the kernels that are chosen within it."""

import dataclasses

import pytest

from glinfer.backend import DeviceInfo
from support import architectures
from support.compute_plans import run
from support.models import assert_close, make_model, noise, onnxruntime_run

pytest.importorskip("glinfer_wgpu_gl")
from glinfer_wgpu_gl._compile.kernels.tilings import SHAPES, Problem, Tilings, problem_key
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._target import Tuning
from support.named_gpus import planned_shaders, target_of

IRIS = target_of("Intel", "Mesa Intel(R) Xe Graphics (TGL GT2)", "integrated")
GEFORCE = target_of("NVIDIA Corporation", "NVIDIA GeForce RTX 3060/PCIe/SSE2", "discrete")
PREFETCHING = "on their way"
LARGE = Problem(1, 4096, 4096, 4096)


@pytest.mark.parametrize(
    ("vendor", "name", "kind", "registers"),
    [
        ("Intel Open Source Technology Center", "Mesa DRI Intel(R) HD Graphics 520", "integrated", 64),
        ("Intel", "Intel(R) Arc(TM) A770 Graphics", "discrete", 64),
        ("Intel open-source Mesa driver", "Intel(R) Xe Graphics (TGL GT2)", "integrated", 64),
        ("", "Intel(R) Iris(R) Xe Graphics", "integrated", 64),
        ("Microsoft Corporation", "D3D12 (Intel(R) UHD Graphics 620)", "integrated", 64),
        ("ATI Technologies Inc.", "Radeon RX 580 Series", "discrete", 256),
        ("radv", "AMD Radeon RX 6800 XT (RADV NAVI21)", "discrete", 256),
        ("NVIDIA Corporation", "NVIDIA H100 80GB HBM3/PCIe/SSE2", "discrete", None),
        ("Imagination Technologies", "PowerVR B-Series BXE-4-32", "integrated", None),
        ("Intel", "llvmpipe (LLVM 15.0.6, 256 bits)", "software", None),
    ],
)
def test_the_budget_follows_the_identity(vendor, name, kind, registers):
    assert typical_limits(vendor, DeviceInfo("gl", 0, name, kind)).get("registers") == registers


@pytest.mark.parametrize("invocations", [128, 1024])
def test_autotuning_stays_within_the_budget(invocations):
    stored = Tuning({problem_key(LARGE, False): dataclasses.astuple(SHAPES[0])})
    assert Tilings(GEFORCE.limits).choose(LARGE, stored) == SHAPES[0]
    for tuning in (stored, *(Tuning(trial=rank) for rank in range(100))):
        tiling = Tilings(IRIS.limits.lowered({"invocations": invocations})).choose(LARGE, tuning)
        assert tiling.thread_rows * tiling.thread_columns == 16 and tiling.threads <= invocations


@pytest.mark.parametrize("backend", ["gl"], indirect=True)
def test_only_a_small_budget_gives_up_large_blocks_and_prefetching(backend):
    model, feeds = architectures.decoder_4bit(width=512, heads=8, inner=2048, vocabulary=512)
    for target, is_lean in ((IRIS, True), (GEFORCE, False)):
        shaders = planned_shaders(target, model, [feeds(1024, 0)])
        tiled = {source: step for source, step in shaders.items() if "_tile[" in source}
        assert {step.kernel.name for step in tiled.values()} == {"gemm", "attention"}
        assert {PREFETCHING in source for source in tiled} == {not is_lean}
        assert any("sum7_1" in source for source in tiled) != is_lean


@pytest.mark.parametrize(("depth", "width"), [(24, 24), (64, 64), (20, 100)])
def test_attention_is_right_without_prefetching(compute_backend, depth, width):
    feeds = {"q": noise(1, 2, 37, depth), "k": noise(1, 2, 70, depth), "v": noise(1, 2, 70, width, seed=1)}
    model = make_model("t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)", feeds)
    got, plan = run(compute_backend, model, [feeds], limits={"registers": 64})
    assert_close(got, onnxruntime_run(model, feeds))
    [(step, _, source)] = plan.executable.sources()
    assert step.kernel.name == "attention" and PREFETCHING not in source


def test_attention_in_two_passes_is_right_without_prefetching(compute_backend):
    feeds = {"q": noise(1, 2, 37, 24), "k": noise(1, 2, 70, 24), "v": noise(1, 2, 70, 24, seed=1)}
    scores = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s)"
    model = make_model(f"{scores} h = Cast<to=10>(p) w = Cast<to=1>(h) y = MatMul(w, v)", feeds)
    got, plan = run(compute_backend, model, [feeds], limits={"registers": 64})
    [step] = plan.schedule.steps
    assert step.primitive.weight_cast is not None
    assert_close(got, onnxruntime_run(model, feeds), 1e-3)  # a weight may round to the next half


def test_a_decoder_is_right_within_a_small_budget(compute_backend):
    model, feeds = architectures.decoder_4bit(width=128, heads=2, kv_heads=1, inner=160, vocabulary=72)
    got, _ = run(compute_backend, model, [feeds(37, 0)], limits={"registers": 64, "cores": 16})
    assert_close(got, onnxruntime_run(model, feeds(37, 0)), 1e-4)
