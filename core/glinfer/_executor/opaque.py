"""Strings and complex numbers, which no kernel reads, through the operators that only move elements.

Each element is replaced by its row in a table, the operator's own lowering moves those integers, and the result is
looked up. So every attribute, opset and index check is as it is for numbers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._frontend.graph import Node

MOVERS = frozenset({
    "CenterCropPad", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "OneHot",
    "Pad", "Reshape", "Resize", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND", "Slice", "SpaceToDepth",
    "Split", "SplitToSequence", "Squeeze", "TensorScatter", "Tile", "Transpose", "Trilu", "Unsqueeze", "Upsample",
    "Where",
})  # fmt: skip


def moves_opaque(node: Node, inputs: list[Any]) -> bool:
    """Whether a node is given strings or complex numbers, and does no arithmetic on them."""
    if node.domain or node.op_type not in MOVERS or not any(map(_is_opaque, inputs)):
        return False
    if node.op_type in ("Resize", "Upsample"):
        extrapolates = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes.get("mode", "nearest") == "nearest" and not extrapolates
    return bool(node.attributes.get("reduction", "none") == "none")


def move_opaque(inputs: list[Any], move: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """The results of `move`, which is given integers in the place of the opaque elements."""
    dtype = next(filter(_is_opaque, inputs)).dtype
    parts = [np.array(["" if dtype == dtypes.STRING else 0], dtype)]  # row 0 is what Pad and Trilu fill with
    numbered, start = list(inputs), 1
    for position, x in enumerate(inputs):
        if _is_opaque(x):
            numbered[position] = np.arange(start, start + x.size, dtype=dtypes.INT64).reshape(x.shape)
            parts.append(x.ravel())
            start += x.size
    table = np.concatenate(parts)

    def looked_up(rows: Any) -> Any:
        return list(map(looked_up, rows)) if isinstance(rows, list) else table[rows.ravel()].reshape(rows.shape)

    return list(map(looked_up, move(numbered)))


def _is_opaque(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "Oc"
