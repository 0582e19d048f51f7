"""Decides whether a device's matrix units are used. Some drivers list shapes that are wrong, or very slow."""

import dataclasses
import json
import logging
import time
from typing import Any

import numpy as np
from onnx import ModelProto, numpy_helper, parser

import glinfer
from glinfer import dtypes
from glinfer import tensor as T
from glinfer.backend import DeviceInfo, DiskCache, Schedule, half_precision_tensors
from glinfer.dtypes import Array
from glinfer.errors import BackendError, DeviceLostError, InputError
from glinfer.ir import Tensor, variables
from glinfer_wgpu_gl._compile.kernels.quantized import quantized
from glinfer_wgpu_gl._target import Features, MatrixShape, Target

_log = logging.getLogger("glinfer")
_ENTRY, _IN_USE = "matrix units 1", "in use"
_ROWS, _SIDE, _PRODUCTS = 2048, 512, 8
_LAYERS = {
    "float16": "x{1} = MatMul(x{0}, w)",
    "int8": "s{0} = MatMulInteger(x{0}, w) x{1} = Cast<to=3>(s{0})",
}


class MatrixUnits:
    """`wanted` is the session's option: True or False, or None to go by the device's verdict."""

    def __init__(self, info: DeviceInfo, listed: Features, wanted: object) -> None:
        if not isinstance(wanted, bool | None):
            raise InputError(f"matrix_units must be True, False or None, not {wanted!r}")
        self._info, self._listed, self._cache = info, listed, DiskCache(info, "tuning")
        #: For each type of operand, that its units are in use, or why not.
        self._verdicts: dict[str, str] = {}
        if wanted is not None or info.kind == "software":
            verdict = _IN_USE if wanted else "turned off" if wanted is False else "not used in software"
            self._verdicts = {shape.operands: verdict for shape in listed.matrices}
        elif listed.matrices:
            self._verdicts = self._stored()

    def features(self) -> Features:
        """The device's features, with only the units that are known to be worth using."""
        used = tuple(shape for shape in self._listed.matrices if self._verdicts.get(shape.operands) == _IN_USE)
        return dataclasses.replace(self._listed, matrices=used)

    def settle(self, subject: Tensor | Schedule, target: Target) -> bool:
        """Try the untried units that bear on a subject, and remember the verdicts. Returns whether there were any."""
        untried = (shape for shape in self._listed.matrices if shape.operands not in self._verdicts)
        shapes = [shape for shape in untried if _bears_on(shape, subject, target)]
        for shape in shapes:
            _log.info("trying the %s matrix units of %s", shape.operands, self._info.name)
            self._verdicts[shape.operands] = _verdict(self._info, shape)
            self._cache.write({_ENTRY: json.dumps(self._stored() | self._verdicts).encode()})
        return bool(shapes)

    def _stored(self) -> dict[str, str]:
        verdicts: dict[str, str] = json.loads(self._cache.read(_ENTRY) or "{}")
        return verdicts

    def describe(self) -> str:
        shapes = ((x, self._verdicts.get(x.operands, "not tried yet")) for x in self._listed.matrices)
        return "; ".join(f"{x.operands} {x.rows}x{x.columns}x{x.depth}: {verdict}" for x, verdict in shapes) or "none"


def _bears_on(shape: MatrixShape, subject: Tensor | Schedule, target: Target) -> bool:
    """Whether a product could use the units, or a schedule would store halves if they were in use."""
    if isinstance(subject, Schedule):
        return shape.operands == "float16" and bool(half_precision_tensors(subject, declared_only=True))
    source = subject.source
    if not isinstance(source, T.MatMul | T.Conv | T.Attention):
        return False
    if shape.operands == "float16":
        return target.stores_halves or dtypes.FLOAT16 in (x.dtype for x in source.operands)
    return all(x.dtype.kind in "iu" or quantized(x[variables(x.shape)]) for x in source.operands)


def _verdict(info: DeviceInfo, shape: MatrixShape) -> str:
    random = np.random.default_rng(0)
    if shape.operands == "int8":
        x, w = (random.integers(-128, 128, (rows, _SIDE), np.int8) for rows in (_ROWS, _SIDE))
    else:
        x, w = (
            (random.standard_normal((n, _SIDE)) / scale).astype(np.float16)
            for n, scale in ((_ROWS, 1), (_SIDE, _SIDE**0.5))
        )
    layers = " ".join(_LAYERS[shape.operands].format(n, n + 1) for n in range(_PRODUCTS))
    kind = f"{shape.operands}[{_ROWS}, {_SIDE}]"
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> g ({kind} x0) => ({kind} x{_PRODUCTS}) {{ {layers} }}'
    )
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    want, plain_seconds = _timed(model, x, info, matrix_units=False)
    try:
        got, seconds = _timed(model, x, info, matrix_units=True)
    except DeviceLostError:
        raise
    except BackendError as error:
        return f"not used, since they fail: {error}"
    if not np.linalg.norm(got - want) <= (0.01 if shape.operands == "float16" else 0) * np.linalg.norm(want):
        return "not used, since their results are wrong"
    return _IN_USE if seconds < plain_seconds else "not used, since they are slower"


def _timed(model: ModelProto, x: Array, info: DeviceInfo, **options: Any) -> tuple[Array, float]:
    """A model's result, and the least time that it takes when fed its own result."""
    with glinfer.InferenceSession(model, info.backend, False, device=info.index, **options) as session:
        kept, times = [session.get_outputs()[0].name], list[float]()
        (y,) = session.run(None, {"x0": x}, keep_on_device=kept)
        while len(times) < 12 and sum(times) < 0.2:
            start = time.perf_counter()
            session.run(None, {"x0": y}, keep_on_device=kept)
            times.append(time.perf_counter() - start)
        return y.numpy().astype(np.float32), min(times)
