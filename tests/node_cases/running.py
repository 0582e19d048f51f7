"""Runs one case through ONNX's own test runner."""

import functools
import warnings
from types import SimpleNamespace

import onnx.backend.test
from onnx.backend.test.loader import load_model_tests

import glinfer
from glinfer import onnx_backend
from glinfer.errors import BackendError

#: A case passes with no node on the host or with some, gives another value or a refusal, or crashes.
DEVICE, HOST, FAILS, CRASHES = "device", "host", "fails", "crashes"


@functools.cache
def all_cases():
    """ONNX builds them in memory, which takes some seconds."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


@functools.cache
def _runner():
    all_cases()

    # Through a keyword that each test passes on, `prepare` gives back the session, so that it can be asked and closed.
    def prepare(model, device, opened, **options):
        opened.append(onnx_backend.prepare(model, device, **options))
        return opened[-1]

    backend = SimpleNamespace(prepare=prepare, supports_device=onnx_backend.supports_device)
    return onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]


def run_case(name, backend):
    """The outcome, and what went wrong or went to the host."""
    opened = []
    try:
        getattr(_runner(), f"{name}_cpu")(None, opened=opened, backend=backend)
        assert "bernoulli" not in name, "the draws were equal, but only by chance"
        host_nodes = opened[0].session.host_nodes
        return (HOST, str(host_nodes)) if host_nodes else (DEVICE, "")
    except (AssertionError, TypeError, glinfer.GlinferError) as error:  # the first two are the runner's own
        internal = type(error) is glinfer.GlinferError or isinstance(error, BackendError)
        return CRASHES if internal else FAILS, f"{type(error).__name__}: {' '.join(str(error).split())}"
    finally:
        for prepared in opened:
            prepared.session.close()


def operator_of(name):
    """The operator that a case tests, or "" for one that tests a function body or several nodes."""
    nodes = [node for node in all_cases()[name].model.graph.node if node.op_type != "Constant" or "constant" in name]
    return nodes[0].op_type if len(nodes) == 1 and "_expanded" not in name else ""
