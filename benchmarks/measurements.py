"""What is measured. Each function runs in a process of its own, and returns plain data."""

import dataclasses
import importlib.metadata
import math
import os
import statistics
import time
from pathlib import Path

import engines
import generation
import numpy as np
from networks import Case

TOLERANCE = 1e-4
PRODUCT_SIDE = 4096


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
    _prepared[-1]()
    return {}


def save_reference(case: Case, folder: Path) -> None:
    np.save(case.reference(folder), engines.onnxruntime_run(dataclasses.replace(case, form=""), folder)())


def warm_run(engine: str, case: Case, folder: Path, warming: float) -> dict:
    run = _prepared[-1]
    median_ms(run, warming)
    result = {"ms": median_ms(run), "error": relative_error(run(), np.load(case.reference(folder)))}
    if not result["error"] <= TOLERANCE and not case.form:
        return {"failed": f"its relative error is {result['error']:.1e}"}
    return result | (_resources(run.session) if hasattr(run, "session") else {})


def _resources(session) -> dict:
    device = session.device
    return {"device": f"{device.name}, {device.driver}", "peak_bytes": session._context.device.memory()[1]}


def first_result(engine: str, model: Case | str, folder: Path) -> dict:
    """Seconds from opening a case, or a decoder by its name, to its first result, in a new process."""
    __import__("onnxruntime" if engine == "webgpu" else "glinfer._session")
    start = time.perf_counter()
    if isinstance(model, str):
        generation.open_decoder(engine, model, folder).step(generation.CHAT[0][0])
    else:
        engines.ENGINES[engine](model, folder)()
    return {"seconds": time.perf_counter() - start}


def square_product(engine: str, dtype: str) -> dict:
    """TFLOP/s of one large product, with its operands and its result on the device."""
    a, b = np.random.default_rng(0).standard_normal((2, PRODUCT_SIDE, PRODUCT_SIDE), dtype=np.float32).astype(dtype)
    if engine == "torch-graph":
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
            matrix = f"{dtype.removesuffix('32')}[{PRODUCT_SIDE}, {PRODUCT_SIDE}]"
            text = f'<ir_version: 9, opset_import: ["" : 18]> g ({matrix} a, {matrix} b) => ({matrix} y) {{ {body} }}'
            return glinfer.InferenceSession(onnx.parser.parse_model(text), backend=engine, host_fallback=False)

        upload, session = open_model("y = Max(a, b)"), open_model("y = MatMul(a, b)")
        feeds = {k: upload.run(None, {"a": x, "b": x}, keep_on_device=["y"])[0] for k, x in (("a", a), ("b", b))}

        def run():
            return session.run(None, feeds, keep_on_device=["y"])[0]  # a run returns when the device has finished

        corner = run().numpy()[:64]
    if not relative_error(corner, a[:64].astype(float) @ b.astype(float)) <= (
        TOLERANCE if dtype == "float32" else 1e-3
    ):
        return {"failed": "the product is wrong"}
    median_ms(run, 0.6)
    return {"tflops": 2 * math.pow(PRODUCT_SIDE, 3) / median_ms(run) / 1e9}
