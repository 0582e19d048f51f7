"""Makes a session's plans for ranges of sizes ahead of any run, by running on made-up inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from glinfer import dtypes
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.runner import Context, Runner
from glinfer._session.coverage import Coverage, Point
from glinfer._session.interface import declared_shape
from glinfer.errors import InputError


class Preparation(Coverage[bool]):
    """A case is the value of any flags among the inputs. As in a merged decoder, a flag usually chooses a branch.

    `attempt` calls a function that makes a run, on the thread that suits it.
    """

    def __init__(
        self,
        inputs: Sequence[ValueInfoProto],
        sizes: Mapping[str, Any],
        runner: Runner,
        context: Context,
        attempt: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._runner, self._context, self._attempt = runner, context, attempt
        self._inputs = {value.name: _described(value) for value in inputs}
        axes = dict.fromkeys(n for _, shape in self._inputs.values() for n in shape if not isinstance(n, int))
        super().__init__(axes, sizes, context)

    def prepare(self) -> None:
        context = self._context
        self._attempt(lambda: context.before_planning(size_has_changed=True))
        context.only_prepares = True
        try:
            self.cover([True, False] if any(_is_flag(*x) for x in self._inputs.values()) else [True])
        finally:
            context.only_prepares = False

    def first_stages(self) -> Sequence[LoadedStage]:
        return [loaded for loaded in self._runner.stages.known_at(0) if not loaded.stage.is_narrow]

    def values(self, point: Point, case: bool) -> dict[str, Any]:
        return {**self._runner.graph.constants, **self._feeds(point, case, 1)}

    def run(self, point: Point, case: bool, fill: int) -> None:
        self._attempt(lambda: self._runner.run(self._feeds(point, case, fill)))

    def _feeds(self, point: Point, flag: bool, fill: int) -> dict[str, Any]:
        feeds = {}
        for name, (dtype, shape) in self._inputs.items():
            value = "" if dtype == dtypes.STRING else flag if _is_flag(dtype, shape) else fill
            feeds[name] = np.broadcast_to(np.array(value, dtype), [point.get(size, size) for size in shape])
        return feeds


def _is_flag(dtype: dtypes.DType, shape: Sequence[Hashable]) -> bool:
    return dtype == dtypes.BOOL and all(size == 1 for size in shape)


def _described(value: ValueInfoProto) -> tuple[dtypes.DType, list[Any]]:
    shape, element = declared_shape(value.type), value.type.tensor_type.elem_type
    if shape is None or not element:
        raise InputError(f"the input {value.name!r} is no tensor of a known type and rank, so run the model instead")
    return dtypes.from_onnx(element), [((value.name,), n) if size is None else size for n, size in enumerate(shape)]
