"""Random small graphs against onnxruntime. Unlike ONNX's node tests, they reach fusion, layouts and symbolic sizes.

GLINFER_TEST_SEEDS=1000:3000 runs other seeds, on every backend.
"""

import pytest

from support.differential import SEEDS, compare
from support.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(backend, seed):
    # A software renderer has kernels of its own, unless it claims a real GPU's cores.
    as_a_gpu = {"limits": {"cores": 132}} if seed % 2 and backend in ("vulkan", "gl", "wgpu", "gles") else {}
    compare(backend, RandomGraph(seed, runs=3, nodes=8), **as_a_gpu)


@pytest.mark.parametrize("seed", range(100, 160))
def test_larger_random_graph_over_many_sizes(seed):
    compare("numpy", RandomGraph(seed))
