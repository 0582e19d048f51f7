"""Random small graphs against onnxruntime. Unlike ONNX's node tests, they reach fusion, layouts and symbolic sizes.

GLINFER_TEST_SEEDS=1000:3000 runs other seeds, on every backend.
"""

import os

import numpy as np
import onnx.printer
import pytest
from random_graphs import RandomGraph

import glinfer

CHOSEN = os.environ.get("GLINFER_TEST_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else range(4)


def compare(backend, graph, **options):
    try:
        with glinfer.InferenceSession(graph.model, backend=backend, host_fallback=False, **options) as session:
            for feeds, expected in zip(graph.feeds, graph.expected, strict=True):
                for got, want in zip(session.run(None, feeds), expected, strict=True):
                    if want.dtype.kind == "f":
                        margin = 5e-5 * np.abs(want).max(initial=1)
                        np.testing.assert_allclose(got, want, rtol=0, atol=margin, strict=True)
                    else:
                        np.testing.assert_array_equal(got, want, strict=True)
    except Exception as error:
        error.add_note(onnx.printer.to_text(graph.model.graph))
        raise


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(backend, seed):
    # A software renderer has kernels of its own, unless it claims a real GPU's cores.
    as_a_gpu = {"limits": {"cores": 132}} if seed % 2 and backend in ("gl", "wgpu") else {}
    compare(backend, RandomGraph(seed, runs=3, nodes=8), **as_a_gpu)


@pytest.mark.parametrize("seed", range(100, 160))
def test_larger_random_graph_over_many_sizes(seed):
    compare("numpy", RandomGraph(seed))
