"""Finds the stage that serves a run: among those that the session has, in the plan cache, or by planning."""

from __future__ import annotations

import functools
import logging
import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from glinfer._executor.free_axes import FIXED, AllAxes, ChangedAxes, FreeAxes, Place
from glinfer._executor.guards import Observer
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.plan_cache import PlanCache, extent_of
from glinfer._executor.planner import Planner
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.tensors import SMALL_ELEMENTS
from glinfer.ir import Constant

_log = logging.getLogger("glinfer")
_STAGES_KEPT = 32
#: Fewer nodes are planned so quickly that their plan is stored only when it is asked for.
_FEWEST_CACHED = 16


class Stages:
    """The stages of one graph, by the position of their first node. The latest to be used is tried first."""

    def __init__(self, graph: Graph, planner: Planner, cache: PlanCache | None, *, is_main: bool) -> None:
        self._graph, self._planner, self._cache, self._is_main = graph, planner, cache, is_main
        self._stages: dict[int, list[LoadedStage]] = {}
        self._axes: dict[int, FreeAxes] = {}
        self._keys: dict[LoadedStage, object] = {}
        self._producers = {name: position for position, node in enumerate(graph.nodes) for name in node.outputs}
        self._dims = {value.name: value.type.tensor_type.shape.dim for value in graph.proto.input}

    def close(self) -> None:
        for stages in self._stages.values():
            for stage in stages:
                stage.close()
        self._stages.clear()
        self._keys.clear()

    def known_at(self, position: int) -> Sequence[LoadedStage]:
        return self._stages.get(position, ())

    def at(self, position: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        """The stage that begins at a node and serves a run's values, and the values of its symbols."""
        stages = self._stages.setdefault(position, [])
        if (found := self._serving(stages, values)) is not None:
            return found
        self._planner.before_planning(size_has_changed=bool(stages))
        if (found := self._serving(stages, values)) is not None:  # one may have been widened
            return found
        loaded, symbols = self._new_stage(position, values)
        self._planner.plans_made += loaded.stage.obstacle is None
        for warning in loaded.stage.warnings:
            _log.warning("%s", warning)
        if self._planner.wants_all_sizes:
            _ = loaded.executable  # first, so that it takes over the weights
            self._drop(stages, [old for old in stages if old.stage.is_narrow])
        stages.insert(0, loaded)
        self._drop(stages, stages[_STAGES_KEPT:])
        return loaded, symbols

    def widen(self) -> None:
        """Compile and load each narrow stage again, for all sizes. One from the plan cache waits for its next run."""
        for stages in self._stages.values():
            for rank, old in enumerate(stages):
                if old.stage.is_narrow and old.schedule is not None:
                    new = self._planner.compile(old.stage, old.schedule)
                    _ = new.executable
                    stages[rank] = new
                    old.close()
                    if self._cache is not None and (key := self._keys.pop(old, None)):
                        self._cache.write(key, new.stage)

    def _serving(self, stages: list[LoadedStage], values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]] | None:
        for rank, loaded in enumerate(stages):
            is_outdated = loaded.stage.is_narrow and self._planner.wants_all_sizes
            if not is_outdated and (symbols := loaded.match(values)) is not None:
                if rank:
                    stages.insert(0, stages.pop(rank))
                return loaded, symbols
        return None

    def _drop(self, stages: list[LoadedStage], dropped: Sequence[LoadedStage]) -> None:
        for loaded in dropped:
            stages.remove(loaded)
            self._keys.pop(loaded, None)
            loaded.close()

    def _new_stage(self, start: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        graph, planner, cache = self._graph, self._planner, self._cache
        if start not in self._axes:
            declared = functools.partial(Stages._declared, weakref.proxy(self))  # a cycle would keep the weights
            self._axes[start] = AllAxes(declared) if planner.frees_all_axes else ChangedAxes()
        axes, given = self._axes[start], {name: values[name] for name in sorted(values.keys() - graph.constants.keys())}
        key = graph.inputs, graph.outputs, start, axes.prepare(given)
        if cache is None or any(map(_is_keyed_by_session, given.values())):
            return self._planned(start, values, axes)
        for stage in cache.read(key, narrow_too=not planner.wants_all_sizes):
            loaded = LoadedStage(stage, planner.device)
            if (symbols := loaded.match(values)) is not None:
                axes.note(stage, values)
                cache.in_use += 1
                planner.has_symbols |= bool(symbols)
                _log.debug("read the plan of nodes %d to %d from disk", start, stage.end - 1)
                return loaded, symbols
        loaded, symbols = self._planned(start, values, axes)
        if planner.only_prepares or _are_many(graph.nodes[start : loaded.stage.end]):
            self._keys[loaded] = key
            cache.write(key, loaded.stage)
        return loaded, symbols

    def _planned(self, start: int, values: Mapping[str, Any], axes: FreeAxes) -> tuple[LoadedStage, tuple[int, ...]]:
        observer = Observer(values, axes)
        loaded = self._planner.plan(self._graph, start, values, observer)
        symbols = observer.symbols.values()
        if loaded.stage.obstacle is None:
            _log.debug("planned nodes %d to %d with %d symbols", start, loaded.stage.end - 1, len(symbols))
        return loaded, symbols

    def _declared(self, place: Place) -> Hashable:
        """What is known of a size: from the plan that made its value, or else from the graph's declaration."""
        (name, *within), axis = place
        if name in self._producers:
            start = max(
                position for position in self._stages if position <= self._producers[name] and self._stages[position]
            )
            formula = None if within else self._stages[start][0].stage.size_of(name, axis)
            return FIXED if isinstance(formula, int) else formula and (start, formula)
        if isinstance(axis, int) and not within and axis < len(dims := self._dims.get(name, ())):
            is_fixed = dims[axis].HasField("dim_value") and dims[axis].dim_value >= 0
            return dims[axis].dim_param or (FIXED if is_fixed else self._undeclared(axis))
        return self._undeclared(axis)

    def _undeclared(self, axis: object) -> Hashable:
        # A subgraph's sizes follow from those of the graph around it.
        return None if self._is_main or self._planner.has_symbols or not isinstance(axis, int) else FIXED


def _are_many(nodes: Sequence[Node]) -> bool:
    return sum(map(extent_of, nodes[:_FEWEST_CACHED])) >= _FEWEST_CACHED


def _is_keyed_by_session(value: Any) -> bool:
    """Whether a value holds a constant too large to be keyed by its contents. No other session has that key."""
    if isinstance(value, list):
        return any(map(_is_keyed_by_session, value))
    return isinstance(value, Constant) and math.prod(value.shape) > SMALL_ELEMENTS
