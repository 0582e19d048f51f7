"""Compares glinfer with onnxruntime's CPU on a folder of models, by the relative L2 error of the worst output.

The folder holds NAME.onnx, and its inputs by name in NAME.npz. A NAME.npz in a subfolder, such as a decoder's second
step, is run next in the same session. A model fails if it is outside its tolerance, or if a convolution, a product
or a recurrence ran on the host.
"""

import argparse
import logging
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import glinfer

_HEAVY = re.compile(r"Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")
_INTEGER_ARITHMETIC = re.compile(r"Quantize|QLinear|Integer")


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def tolerance_of(path: Path) -> float:
    """Looser for a model that rounds its activations, where engines may each be right and still differ."""
    graph = onnx.load(path, load_external_data=False).graph
    if any(_INTEGER_ARITHMETIC.search(node.op_type) for node in nodes_of(graph)):
        return 5e-2
    return 5e-3 if any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in graph.initializer) else 1e-3


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape or got.dtype != want.dtype:
        return np.inf
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    return float(np.nan_to_num(np.linalg.norm(got - want), nan=np.inf) / (np.linalg.norm(want) or 1))


def compare(path: Path, backend: str, runs: list[tuple[dict, list]], tolerance: float, host_fallback: bool) -> bool:
    start = time.perf_counter()
    try:
        with glinfer.InferenceSession(path, backend, host_fallback) as session:
            errors = [max(map(relative_error, session.run(None, feeds), wanted)) for feeds, wanted in runs]
            on_host = list(session.host_nodes)
    except glinfer.GlinferError as error:
        print(f"FAIL {path.stem} on {backend}: {error}", flush=True)
        return False
    passed = max(errors) <= tolerance and not any(_HEAVY.search(label.split()[0]) for label in on_host)
    print(
        f"{'ok  ' if passed else 'FAIL'} {path.stem} on {backend}: {', '.join(f'{error:.1e}' for error in errors)}",
        f"(limit {tolerance:.0e}, {time.perf_counter() - start:.0f} s); on the host: {', '.join(on_host) or 'nothing'}",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("-k", dest="pattern", default="", help="only the models that match this regular expression")
    parser.add_argument("--tolerance", type=float, help="by default 1e-3, 5e-3 for float16, and 5e-2 for int8")
    parser.add_argument("--no-host-fallback", dest="host_fallback", action="store_false")
    options = parser.parse_args()
    logging.getLogger("glinfer").setLevel(logging.ERROR)
    onnxruntime.set_default_logger_severity(4)
    paths = [path for path in sorted(options.folder.glob("*.onnx")) if re.search(options.pattern, path.stem)]
    if not paths:
        parser.error(f"there is no such model in {options.folder}")
    passed = []
    for path in paths:
        peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        files = [path.with_suffix(".npz"), *sorted(options.folder.glob(f"*/{path.stem}.npz"))]
        runs = [(feeds, peer.run(None, feeds)) for feeds in (dict(np.load(file)) for file in files)]
        del peer
        tolerance = options.tolerance or tolerance_of(path)
        passed += [compare(path, backend, runs, tolerance, options.host_fallback) for backend in options.backends]
    print(f"{sum(passed)} of {len(passed)} agree")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
