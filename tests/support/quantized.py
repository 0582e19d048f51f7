"""Seeded levels and scales for quantized tensors."""

import numpy as np
from onnx import TensorProto, helper

from support.models import noise

INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)


def levels(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def steps_of(*shape, seed=0):
    return np.abs(noise(*shape, seed=seed)) / 50 + np.float32(0.01)
