"""Runs a CompiledModel on a compute driver, as a runtime with no planner would: it knows only `glinfer.program`."""

import contextlib
import math

import numpy as np

from glinfer.program import Argument, Branch, Call, Computed, Draw, FromSizes, Prefix, evaluator


class _MisfitError(Exception):
    pass


class Replayer:
    def __init__(self, model, load_program):
        self._model, self._random = model, np.random.default_rng(0)
        self._executables = [plan.program and load_program(plan.program) for plan in model.plans]

    def run(self, feeds):
        constants = {number: blob.read() for number, blob in self._model.constants.items()}
        for main in self._model.mains:
            with contextlib.suppress(_MisfitError):
                return self._block(main, constants, [feeds[name] for name in self._model.inputs])
        raise ValueError("no plan serves these sizes")

    def _block(self, block, outer, inputs):
        values = outer | dict(zip(block.inputs, inputs, strict=True))
        for step in block.instructions:
            if isinstance(step, Call):
                results = self._call(step.plan, [values[n] for n in step.inputs])
            elif isinstance(step, Draw):
                results = [self._random.integers(0, 2**32, step.length, np.uint32)]
            elif isinstance(step, Branch):
                results = self._block(step.then if values[step.condition].item() else step.otherwise, values, [])
            else:
                results = self._loop(step, values)
            values.update(zip(step.outputs, results, strict=True))
        return [values[n] for n in block.outputs]

    def _loop(self, loop, values):
        trips = np.inf if loop.trips is None else values[loop.trips].item()
        going_on = loop.condition is None or values[loop.condition].item()
        state, rows = [values[n] for n in loop.state], []
        while going_on and len(rows) < trips:
            counters = np.full(loop.counter_shapes[0], len(rows), np.int64), np.full(loop.counter_shapes[1], True)
            condition, *results = self._block(loop.body, values, [*counters, *state])
            going_on = loop.condition is None or condition.item()
            state, rows = results[: len(state)], [*rows, results[len(state) :]]
        stacks = (
            map(np.stack, zip(*rows, strict=True)) if rows else (np.empty(x.shape, x.dtype) for x in loop.empty_stacks)
        )
        return [*state, *stacks]

    def _call(self, number, inputs):
        plan = self._model.plans[number]
        pairs = [pair for x, pattern in zip(inputs, plan.inputs, strict=True) for pair in _sizes(x, pattern)]
        found = {formula[1]: size for formula, size in pairs if not isinstance(formula, int) and formula[0] == "symbol"}
        symbols = tuple(found[n] for n in sorted(found))

        def at(formulas):
            return evaluator(formulas)(*symbols)

        if at(formula for formula, _ in pairs) != tuple(size for _, size in pairs) or not all(at(plan.guards)):
            raise _MisfitError
        outputs = []
        if plan.program is not None:
            keep = [False] * len(plan.program.outputs)
            outputs = self._executables[number].run(symbols, [inputs[n] for n in plan.arguments], keep)

        def value(source):
            if isinstance(source, Argument | Computed):
                return (inputs if isinstance(source, Argument) else outputs)[source.position]
            if isinstance(source, FromSizes):
                return np.array(at(source.elements), source.dtype).reshape(at(source.shape))
            if isinstance(source, Prefix):
                shape = list(at(source.shape))
                shape[source.axis] = value(source.size).item()
                return value(source.elements)[: math.prod(shape)].reshape(shape)
            return source.read()

        for check in plan.checks:
            indices, (low, high) = value(check.indices), at([check.low, check.high])
            if ((indices < low) | (indices > high)).any():
                raise IndexError(check.node)
        return list(map(value, plan.results))


def _sizes(array, pattern):
    yield from zip(pattern.shape, array.shape, strict=True)
    if pattern.elements is not None:
        yield from zip(pattern.elements, array.ravel().tolist(), strict=True)
