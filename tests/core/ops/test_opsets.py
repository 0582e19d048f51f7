"""Every version of every operator that onnx knows has a contract that takes all that it may be given."""

import inspect

from onnx import defs

from glinfer._executor.reference import ALLOWLIST
from glinfer._ops import glinfer_ops
from support.models import check, noise

CONTRACTS = glinfer_ops()
REFUSED = {"Gradient"}


def versions():
    """Each schema of each of ONNX's domains, with each opset in which it holds."""
    return [
        (defs.get_schema(name, opset, domain), opset)
        for domain, name in sorted({(schema.domain, schema.name) for schema in defs.get_all_schemas()})
        for opset in range(1, defs.C.schema_version_map()[domain][1] + 1)
        if defs.has(name, opset, domain)
    ]


def contracts_of(schema, opset):
    own = [c for c in CONTRACTS if (c.domain, c.name) == (schema.domain, schema.name) and c.since <= opset]
    return {contract.kind: contract for contract in sorted(own, key=lambda contract: contract.since)}.values()


def not_taken(schema, contract):
    parameters = inspect.signature(contract.function).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    inputs = [] if inspect.Parameter.VAR_POSITIONAL in kinds else [value.name for value in schema.inputs]
    attributes = [] if inspect.Parameter.VAR_KEYWORD in kinds else sorted(schema.attributes.keys() - parameters.keys())
    return inputs[kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) :] + attributes


def test_every_operator_has_a_contract_or_a_function_body():
    bodiless = [(s, opset) for s, opset in versions() if not (s.has_function or s.has_context_dependent_function)]
    assert {s.name for s, opset in bodiless if not contracts_of(s, opset)} - ALLOWLIST.keys() == REFUSED


def test_contracts_take_every_input_and_attribute():
    gaps = {(s.name, opset, c.kind): not_taken(s, c) for s, opset in versions() for c in contracts_of(s, opset)}
    assert {version: names for version, names in gaps.items() if names} == {}


def test_experimental_operators_of_old_models():
    body = """y1 = ImageScaler<scale=0.5, bias=[1.0, -2.0]>(x) y2 = Affine<alpha=2.0, beta=-1.0>(x)
        y3 = Crop<border=[1, 2, 0, 1]>(x) y4 = Crop<border=[2, 1, 0, 0], scale=[2, 3]>(x)
        y5 = ScaledTanh<alpha=2.0, beta=0.5>(x) y6 = ParametricSoftplus<alpha=2.0, beta=0.5>(x)
        y7 = DynamicSlice(x, start, end, axis)"""
    check("numpy", body, {"x": noise(1, 2, 5, 6)}, {"start": [1], "end": [-1], "axis": [3]}, opset=8)
