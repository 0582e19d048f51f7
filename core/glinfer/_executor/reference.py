"""The few nodes that ONNX's reference evaluator computes.

It silently ignores some attributes, so it serves only an allowlist. A test checks each entry, and fails when onnx
adds a version or an attribute to one.
"""

from typing import Any, NamedTuple

from onnx import ValueInfoProto, helper

from glinfer._frontend.graph import Node
from glinfer._frontend.schemas import find_schema
from glinfer.errors import UnsupportedError


class Allowed(NamedTuple):
    #: The opsets in which these versions of the operator began.
    versions: tuple[int, ...]
    #: The NumPy kinds of the first input.
    kinds: str
    attributes: tuple[str, ...]


_RESIZING = (
    *("antialias", "axes", "coordinate_transformation_mode", "cubic_coeff_a", "exclude_outside"),
    *("extrapolation_value", "keep_aspect_ratio_policy", "mode", "nearest_mode"),
)
ALLOWLIST = {
    "ImageDecoder": Allowed((20,), "u", ("pixel_format",)),
    # The formats with a codebook.
    "DequantizePacked": Allowed((29,), "u", ("format", "output_dtype", "shape")),
    # Integers that are scaled by a fraction.
    "Gemm": Allowed((9, 11, 13, 29), "iu", ("alpha", "beta", "transA", "transB")),
    # Scales that are no ratio of small integers.
    "Resize": Allowed((11, 13, 18, 19), "iuf", _RESIZING),
    # Reductions of strings and complex numbers.
    "ScatterElements": Allowed((16, 18, 29), "Oc", ("axis", "reduction")),
    "ScatterND": Allowed((16, 18, 29), "Oc", ("reduction",)),
}


def is_allowed(node: Node, inputs: list[Any]) -> bool:
    allowed, schema = ALLOWLIST.get(node.op_type), find_schema(node.domain, node.op_type, node.opset)
    if node.domain or allowed is None or schema is None or schema.since_version not in allowed.versions:
        return False
    return inputs[0].dtype.kind in allowed.kinds and node.attributes.keys() <= set(allowed.attributes)


def run_reference(node: Node, inputs: list[Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    try:
        if "reference" not in node.memo:
            given, wanted = ([ValueInfoProto(name=n) for n in names if n] for names in (feeds, node.outputs))
            graph = helper.make_graph([node.proto], node.op_type, given, wanted)
            node.memo["reference"] = ReferenceEvaluator(graph, opsets=dict(node.imports.opsets))
        results = iter(node.memo["reference"].run(None, feeds))
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(f"it has no implementation for these inputs: {str(error).splitlines()[0]}") from error
    return [next(results) if name else None for name in node.outputs]
