"""A compiled model's plans, branches and loops as the JSON that interpreter.mjs runs."""

import itertools
from typing import Any

from glinfer import dtypes
from glinfer.export._store import Store
from glinfer.export._targets import type_name
from glinfer.program import (
    Argument,
    Blob,
    Block,
    Branch,
    Call,
    CompiledModel,
    Computed,
    Draw,
    FromSizes,
    Instruction,
    Plan,
    Prefix,
    Source,
)

_VARYING = Argument, Computed, FromSizes, Prefix


class Instructions:
    """The plans' Programs are left to the target, and numbered as in `programs`."""

    def __init__(self, model: CompiledModel, store: Store) -> None:
        self._model, self._store = model, store
        self.programs: list[Any] = []
        self._constants: list[dict[str, Any]] = []
        self._spare_numbers = itertools.count(min(model.constants, default=0) - 1, -1)

    def describe(self) -> dict[str, Any]:
        for number, blob in self._model.constants.items():
            self._constant(number, blob)
        plans = list(map(self._plan, self._model.plans))
        return {"plans": plans, "constants": self._constants, "mains": list(map(_block, self._model.mains))}

    def _constant(self, number: int, blob: Blob) -> int:
        span = self._store.weights(blob.key, lambda: blob.read().astype(dtypes.compute_type(blob.dtype)))
        self._constants.append({"number": number, "type": type_name(blob.dtype), "dims": blob.shape, "span": span})
        return number

    def _plan(self, plan: Plan) -> dict[str, Any]:
        store = self._store
        sizes = [size for pattern in plan.inputs for size in (*pattern.shape, *(pattern.elements or ()))]
        symbols = sorted({size for size in sizes if isinstance(size, tuple) and size[0] == "symbol"})
        if plan.program is not None:
            self.programs.append(plan.program)
        return {
            "inputs": [
                {"dims": store.formulas(x.shape), "elements": x.elements and store.formulas(x.elements)}
                for x in plan.inputs
            ],
            "symbols": list(map(sizes.index, symbols)),
            "guards": store.formulas(plan.guards),
            "program": None if plan.program is None else len(self.programs) - 1,
            "arguments": plan.arguments,
            # A constant result is read through the model's constants, or is part of the plans that use it.
            "results": [self._source(x) if isinstance(x, _VARYING) else None for x in plan.results],
            "checks": [
                {
                    "label": check.node,
                    "indices": self._source(check.indices),
                    "low": store.formula(check.low),
                    "high": store.formula(check.high),
                }
                for check in plan.checks
            ],
        }

    def _source(self, source: Source) -> dict[str, Any]:
        if isinstance(source, Argument):
            return {"argument": source.position}
        if isinstance(source, Computed):
            return {"computed": source.position}
        if isinstance(source, FromSizes):
            dims, elements = map(self._store.formulas, (source.shape, source.elements))
            return {"type": type_name(source.dtype), "dims": dims, "elements": elements}
        if isinstance(source, Prefix):
            parts = {"prefix": self._source(source.elements), "size": self._source(source.size)}
            return parts | {"dims": self._store.formulas(source.shape), "axis": source.axis}
        return {"constant": self._constant(next(self._spare_numbers), source)}


def _block(block: Block) -> dict[str, Any]:
    steps = [_step(step) | {"outputs": step.outputs} for step in block.instructions]
    return {"inputs": block.inputs, "steps": steps, "outputs": block.outputs}


def _step(step: Instruction) -> dict[str, Any]:
    if isinstance(step, Call):
        return {"kind": "call", "plan": step.plan, "inputs": step.inputs}
    if isinstance(step, Draw):
        return {"kind": "draw", "length": step.length}
    if isinstance(step, Branch):
        sides = {"then": _block(step.then), "otherwise": _block(step.otherwise)}
        return {"kind": "branch", "condition": step.condition, **sides}
    return {
        "kind": "loop",
        "trips": step.trips,
        "condition": step.condition,
        "state": step.state,
        "body": _block(step.body),
        "counterShapes": step.counter_shapes,
        "emptyStacks": [{"type": type_name(x.dtype), "dims": x.shape} for x in step.empty_stacks],
    }
