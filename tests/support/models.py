"""Small models from text, and comparison with onnxruntime."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import glinfer


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def make_model(body, inputs, constants=None, opset=18):
    """`body` is ONNX's text syntax; values whose names start with y are outputs.

    `inputs` maps each name to an example array, or to (dtype, dims) where a dim may be a name.
    """
    graph = onnx.parser.parse_graph(f"test () => () {{ {body} }}")
    for name, given in inputs.items():
        dtype, dims = given if isinstance(given, tuple) else (given.dtype, given.shape)
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims))
    graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items())
    graph.output.extend(onnx.ValueInfoProto(name=o) for n in graph.node for o in n.output if o.startswith("y"))
    domains = sorted({node.domain for node in graph.node} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def onnxruntime_run(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(got, want, tolerance=1e-5):
    """Equal in shape and type; integers exactly, and floats within `tolerance` of the largest finite value."""
    for g, w in zip(got, want, strict=True):
        w = np.asarray(w)
        if w.dtype.kind == "f":
            scale = np.abs(w[np.isfinite(w)]).max(initial=0)
            np.testing.assert_allclose(g, w, rtol=0, atol=tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(g, w, strict=True)


def check(backend, body, feeds, constants=None, opset=18, tolerance=1e-5, **options):
    """Run a small model with no host fallback, and compare it with onnxruntime."""
    model = make_model(body, feeds, constants, opset)
    with glinfer.InferenceSession(model, backend=backend, **{"host_fallback": False, **options}) as session:
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds), tolerance)
