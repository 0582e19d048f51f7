"""The operators of ai.onnx.ml that select, encode and fill in features."""

import math
from collections.abc import Sequence

import numpy as np

from glinfer import dtypes
from glinfer._ops.table import Table
from glinfer.dtypes import Array
from glinfer.errors import InputError, ModelError
from glinfer.tensor.views import check_range

OPERATORS = Table("ai.onnx.ml")


@OPERATORS.op("ArrayFeatureExtractor", kind="host")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    """classical machine learning runs in NumPy"""
    if indices.size:
        check_range(int(indices.min()), int(indices.max()), 0, x.shape[-1] - 1)
    return np.atleast_2d(x)[..., indices.ravel()]  # as in onnxruntime, a vector is one example


@OPERATORS.op("Binarizer", kind="host")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    """classical machine learning runs in NumPy"""
    return np.asarray(x > threshold, x.dtype)


@OPERATORS.op("Imputer", kind="host")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    """classical machine learning runs in NumPy"""
    values = np.array(imputed_value_floats or imputed_value_int64s, x.dtype)
    if values.shape not in ((1,), x.shape[-1:]):
        raise ModelError(f"it has {len(values)} imputed values for features of the shape {list(x.shape)}")
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    return np.where(np.isnan(x) if math.isnan(replaced) else x == replaced, values.squeeze(), x)


@OPERATORS.op("OneHotEncoder", kind="host")
def one_hot_encoder(
    x: Array, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Array:
    """classical machine learning runs in NumPy"""
    name, categories = ("cats_strings", cats_strings) if x.dtype == dtypes.STRING else ("cats_int64s", cats_int64s)
    if not categories:
        raise ModelError(f"its input needs the attribute {name}")
    columns = {category: column for column, category in enumerate(categories)}
    keys = (np.trunc(x) if x.dtype.kind == "f" else x).ravel().tolist()  # a whole float is equal to its integer
    if not zeros and (unknown := [key for key in keys if key not in columns]):
        raise InputError(f"{unknown[0]!r} is not one of its categories, and zeros is 0")
    found = np.array([columns.get(key, -1) for key in keys], dtypes.INT64).reshape(*x.shape, 1)
    return np.asarray(found == np.arange(len(categories)), dtypes.FLOAT32)
