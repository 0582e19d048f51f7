"""The operators of ai.onnx.ml that take or give maps, which are dicts, and those that look labels up."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._ops.table import Table
from glinfer.dtypes import Array
from glinfer.errors import InputError, ModelError

OPERATORS = Table("ai.onnx.ml")

_CAST_TYPES = {"TO_FLOAT": dtypes.FLOAT32, "TO_INT64": dtypes.INT64, "TO_STRING": dtypes.STRING}


@OPERATORS.op("ZipMap", kind="host")
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    """it makes maps"""
    labels = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ModelError(f"{len(labels)} labels do not fit scores of shape {list(x.shape)}")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@OPERATORS.op("DictVectorizer", kind="host")
def dict_vectorizer(
    x: Mapping[Any, Any], *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Array:
    """it reads a map"""
    sample = np.asarray(next(iter(x.values()), 0.0))
    dtype = dtypes.STRING if sample.dtype.kind in "OU" else sample.dtype
    blank = "" if dtype == dtypes.STRING else 0
    return np.array([[x.get(key, blank) for key in string_vocabulary or int64_vocabulary]], dtype)


@OPERATORS.op("CastMap", kind="host")
def cast_map(x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    """it reads a map"""
    dtype = _CAST_TYPES[cast_to]
    if map_form == "SPARSE" and min(x, default=0) < 0:
        raise InputError("a key of its map is negative")

    def converted(value: Any) -> Any:
        if dtype == dtypes.STRING:
            return value if isinstance(value, str) else f"{value:f}"
        return (float if dtype == dtypes.FLOAT32 else int)(value)

    keys = range(max_map) if map_form == "SPARSE" else sorted(x)
    return np.array([[converted(x[key]) if key in x else converted(0.0) for key in keys]], dtype)


@OPERATORS.op("CategoryMapper", kind="host")
def category_mapper(
    x: Array,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    """it works on strings"""
    if x.dtype == dtypes.STRING:
        return _looked_up(x, cats_strings, cats_int64s, default_int64, dtypes.INT64)
    return _looked_up(x, cats_int64s, cats_strings, default_string, dtypes.STRING)


@OPERATORS.op("LabelEncoder", kind="host")
def label_encoder_of_classes(x: Array, *, classes_strings: Sequence[str] = (), **defaults: Any) -> Array:
    """it works on strings"""
    return category_mapper(x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


@OPERATORS.op("LabelEncoder", since=2, kind="host")
def label_encoder(x: Array, **attributes: Any) -> Array:
    """it looks values up in a dictionary"""
    [keys] = [value for name, value in attributes.items() if name.startswith("keys_")]
    [name] = [name for name in attributes if name.startswith("values_")]
    values = np.asarray(attributes[name], {"values_floats": dtypes.FLOAT32, "values_strings": dtypes.STRING}.get(name))
    kind, default = {"f": ("float", -0.0), "O": ("string", "_Unused")}.get(values.dtype.kind, ("int64", -1))
    default = attributes.get(f"default_{kind}", default)
    if "default_tensor" in attributes:
        default = attributes["default_tensor"].item()
    return _looked_up(x, np.asarray(keys, x.dtype).tolist(), values.tolist(), default, values.dtype)


def _looked_up(x: Array, keys: Sequence[Any], values: Sequence[Any], default: Any, dtype: dtypes.DType) -> Array:
    def findable(key: Any) -> Any:
        return key if key == key else None  # a NaN matches a NaN

    table = dict(zip(map(findable, keys), values, strict=True))
    return np.array([table.get(findable(key), default) for key in x.ravel().tolist()], dtype).reshape(x.shape)
