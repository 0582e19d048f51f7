"""Finds the stage that serves a run: among those that the session has, in the plan cache, or by planning."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from glinfer._executor.guards import History, Observer, add_to_history, size_class
from glinfer._executor.loaded import LoadedStage
from glinfer._executor.plan_cache import PlanCache, extent_of
from glinfer._executor.planner import Planner
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.tensors import SMALL_ELEMENTS
from glinfer.ir import Constant

_log = logging.getLogger("glinfer")
_STAGES_KEPT = 32
#: Fewer nodes are planned in about the time that it takes to look for their plan on disk.
_FEWEST_CACHED = 16


class Stages:
    """The stages of one graph, by the position of their first node. The latest to be used is tried first."""

    def __init__(self, graph: Graph, planner: Planner, cache: PlanCache | None) -> None:
        self._graph, self._planner, self._cache = graph, planner, cache
        self._stages: dict[int, list[LoadedStage]] = {}
        self._histories: dict[int, History] = {}

    def close(self) -> None:
        for stages in self._stages.values():
            for stage in stages:
                stage.close()
        self._stages.clear()

    def at(self, position: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        """The stage that begins at a node and serves a run's values, and the values of its symbols."""
        stages = self._stages.setdefault(position, [])
        for rank, loaded in enumerate(stages):
            symbols = loaded.match(values)
            if symbols is not None:
                if rank:
                    stages.insert(0, stages.pop(rank))
                return loaded, symbols
        loaded, symbols = self._new_stage(position, values)
        self._planner.plans_made += loaded.stage.obstacle is None
        for warning in loaded.stage.warnings:
            _log.warning("%s", warning)
        stages.insert(0, loaded)
        if len(stages) > _STAGES_KEPT:
            stages.pop().close()
        return loaded, symbols

    def _new_stage(self, start: int, values: dict[str, Any]) -> tuple[LoadedStage, tuple[int, ...]]:
        graph, history = self._graph, self._histories.setdefault(start, {})
        cache = self._cache if _are_many(graph.nodes[start:]) else None
        given = {name: values[name] for name in sorted(values.keys() - graph.constants.keys())} if cache else {}
        if cache is None or any(map(_is_keyed_by_session, given.values())):
            return self._planned(start, values, history)
        key = graph.inputs, graph.outputs, start, size_class(given, history)
        if (stage := cache.read(key)) is not None:
            loaded = LoadedStage(stage, self._planner.device)
            if (symbols := loaded.match(values)) is not None:
                add_to_history(stage, values, history)
                _log.debug("read the plan of nodes %d to %d from disk", start, stage.end - 1)
                return loaded, symbols
        loaded, symbols = self._planned(start, values, history)
        if _are_many(graph.nodes[start : loaded.stage.end]):
            cache.write(key, loaded.stage)
        return loaded, symbols

    def _planned(self, start: int, values: Mapping[str, Any], history: History) -> tuple[LoadedStage, tuple[int, ...]]:
        observer = Observer(values, history)
        loaded = self._planner.plan(self._graph, start, values, observer)
        symbols = observer.finish()
        if loaded.stage.obstacle is None:
            _log.debug("planned nodes %d to %d with %d symbols", start, loaded.stage.end - 1, len(symbols))
        return loaded, symbols


def _are_many(nodes: Sequence[Node]) -> bool:
    return sum(map(extent_of, nodes[:_FEWEST_CACHED])) >= _FEWEST_CACHED


def _is_keyed_by_session(value: Any) -> bool:
    """Whether a value holds a constant too large to be keyed by its contents. No other session has that key."""
    if isinstance(value, list):
        return any(map(_is_keyed_by_session, value))
    return isinstance(value, Constant) and math.prod(value.shape) > SMALL_ELEMENTS
