"""What is measured. Each function runs in a process of its own, and returns plain data."""

import importlib.metadata
import math
import os
import statistics
import time
from pathlib import Path

import engines
import numpy as np
from networks import DECODER_HEADS, DECODER_LAYERS, Case

TOLERANCE = 1e-4
PRODUCT_SIDE = 4096
CACHED_TOKENS, DECODED_TOKENS = 64, 128


def versions() -> dict:
    packages = ("onnxruntime", "onnxruntime-ep-webgpu", "torch")
    return {"CPU cores": os.cpu_count(), **{name: importlib.metadata.version(name) for name in packages}}


def median_ms(run, seconds: float = 0.3) -> float:
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want))


_prepared: list[engines.Run] = []


def prepare(engine: str, case: Case, folder: Path) -> dict:
    """Open a case and run it once, for `warm_run` to time later in this process."""
    _prepared.append(engines.ENGINES[engine](case, folder))
    first = _prepared[-1]()
    if engine == "cpu":
        np.save(folder / f"{case}.npy", first)
    return {}


def warm_run(engine: str, case: Case, folder: Path, warming: float) -> dict:
    run = _prepared[-1]
    if engine == "cpu":
        return {"ms": median_ms(run, 0.2)}
    median_ms(run, warming)
    result = {"ms": median_ms(run), "error": relative_error(run(), np.load(folder / f"{case}.npy"))}
    if not result["error"] <= TOLERANCE and "float16" not in engine:
        return {"failed": f"its relative error is {result['error']:.1e}"}
    return result | (_resources(run) if hasattr(run, "session") else {})


def _resources(run) -> dict:
    """The peak of device memory, the least that the schedule could need, and its arithmetic."""
    context, plans = run.session._context, []
    context.watcher = lambda plan, *_: plans.append(plan)
    run()
    (plan,) = plans
    schedule = plan.schedule
    alive = np.zeros(len(schedule.steps) + 2)
    for tensor, (first, last) in schedule.lifetimes().items():
        alive[first + 1 : last + 2] += tensor.size * tensor.dtype.itemsize
    weights = {x.source.key: x.size * x.source.dtype.itemsize for x in schedule.constants}
    dispatches = plan.stage.plan.program.dispatches
    return {
        "device": f"{run.session.device.name}, {run.session.device.driver}",
        "peak_bytes": context.device.memory()[1],
        "needed_bytes": sum(weights.values()) + alive.max(),
        "flops": sum(d.flops for d in dispatches if schedule.steps[d.step].kernel.name != "map"),
        "dispatches": len(schedule.steps),
    }


def first_result(engine: str, folder: Path) -> dict:
    """Seconds from opening ResNet-50 to its first result, in a new process."""
    __import__("onnxruntime" if engine == "webgpu" else "glinfer._session")
    start = time.perf_counter()
    engines.ENGINES[engine](Case("resnet50", 1, 224), folder)()
    return {"seconds": time.perf_counter() - start}


def square_product(engine: str) -> dict:
    """TFLOP/s of one large product, with its operands and its result on the device."""
    a, b = np.random.default_rng(0).standard_normal((2, PRODUCT_SIDE, PRODUCT_SIDE), dtype=np.float32)
    if engine == "torch":
        torch = engines.full_precision_torch()
        left, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()

        def run():
            product = left @ right
            torch.cuda.synchronize()
            return product

        corner = run()[:64].cpu().numpy()
    else:
        import onnx.parser

        import glinfer

        def open_model(body: str):
            matrix = f"float[{PRODUCT_SIDE}, {PRODUCT_SIDE}]"
            text = f'<ir_version: 9, opset_import: ["" : 18]> g ({matrix} a, {matrix} b) => ({matrix} y) {{ {body} }}'
            return glinfer.InferenceSession(onnx.parser.parse_model(text), backend=engine, host_fallback=False)

        upload, session = open_model("y = Max(a, b)"), open_model("y = MatMul(a, b)")
        feeds = {k: upload.run(None, {"a": x, "b": x}, keep_on_device=["y"])[0] for k, x in (("a", a), ("b", b))}

        def run():
            return session.run(None, feeds, keep_on_device=["y"])[0]  # a run returns when the device has finished

        corner = run().numpy()[:64]
    if not relative_error(corner, a[:64] @ b) <= TOLERANCE:
        return {"failed": "the product is wrong"}
    median_ms(run, 0.6)
    return {"tflops": 2 * math.pow(PRODUCT_SIDE, 3) / median_ms(run) / 1e9}


def decoding(engine: str, folder: Path) -> dict:
    """Tokens a second with the cache on the device. The tokens are given, so that all engines do the same work."""
    past, present = ([f"{name}{n}" for n in range(2 * DECODER_LAYERS)] for name in ("past", "present"))
    random = np.random.default_rng(0)
    start = list(random.standard_normal((len(past), 1, DECODER_HEADS, CACHED_TOKENS, 64), dtype=np.float32))
    if engine in ("cpu", "webgpu"):
        from onnxruntime import OrtValue

        session = engines.onnxruntime_session(folder / "gpt2.onnx", {}, {} if engine == "webgpu" else None)
        start = list(map(OrtValue.ortvalue_from_numpy, start))

        def step(feeds, cache):
            binding = session.io_binding()
            for name, value in feeds.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output("logits", "cpu")
            for name, value, output in zip(past, cache, present, strict=True):
                binding.bind_ortvalue_input(name, value)
                binding.bind_output(output, engine)
            session.run_with_iobinding(binding)
            logits, *cache = binding.get_outputs()
            return logits.numpy(), cache
    else:
        import glinfer

        session = glinfer.InferenceSession(folder / "gpt2.onnx", backend=engine, host_fallback=False)

        def step(feeds, cache):
            logits, *cache = session.run(None, feeds | dict(zip(past, cache, strict=True)), keep_on_device=present)
            return logits, cache

    def decode():
        cache = start
        for position in range(CACHED_TOKENS, CACHED_TOKENS + DECODED_TOKENS):
            logits, cache = step({"token": np.int64([[position * 7]]), "position": np.int64([[position]])}, cache)
        return logits

    logits = decode()
    if engine == "cpu":
        np.save(folder / "gpt2.npy", logits)
        return {}
    if not (error := relative_error(logits, np.load(folder / "gpt2.npy"))) <= TOLERANCE:
        return {"failed": f"its relative error is {error:.1e}"}
    return {"tokens_per_second": 1e3 * DECODED_TOKENS / median_ms(decode)}
