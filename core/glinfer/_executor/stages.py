"""Finds how to run a graph from some node on: by a plan that it has, by one from disk, or by a new one."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from glinfer._executor.archive import Archive, extent_of
from glinfer._executor.blueprint import Blueprint, draw_up, is_keyed_by_session
from glinfer._executor.observations import Conditions, History, Matcher, Observations, situation
from glinfer._executor.plan import Plan
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.schemas import local_function
from glinfer._plan.lowering import Lowering, NeedsHostError
from glinfer.dtypes import is_float
from glinfer.ir import Depends, Tensor, hint
from glinfer.ir.graph import constant
from glinfer.ir.known import NeedsRunError

if TYPE_CHECKING:
    from glinfer._executor.runner import Context

_log = logging.getLogger("glinfer")
_PLANS_KEPT = 32
_READ_BACK_ELEMENTS = 64
#: Fewer nodes are planned in about the time that it takes to look for their plan on disk.
_FEWEST_ARCHIVED = 16


@dataclass(frozen=True)
class Draft:
    """How to run the nodes from some position up to `end`, after which the values in `dead` are not needed."""

    conditions: Conditions
    end: int
    dead: tuple[str, ...]
    #: None where the first node runs by itself, for the reason in `obstacle`.
    blueprint: Blueprint | None
    obstacle: Exception | None


@dataclass(frozen=True)
class Stage:
    draft: Draft
    matcher: Matcher
    plan: Plan | None


class Stages:
    def __init__(self, graph: Graph, context: Context, archive: Archive | None) -> None:
        self._graph, self._context, self._archive = graph, context, archive
        self._stages: dict[int, list[Stage]] = {}
        self._histories: dict[int, History] = {}

    def close(self) -> None:
        for stages in self._stages.values():
            for stage in stages:
                if stage.plan is not None:
                    stage.plan.close()
        self._stages.clear()

    def at(self, position: int, values: dict[str, Any]) -> tuple[Stage, tuple[int, ...]]:
        stages = self._stages.setdefault(position, [])
        for rank, stage in enumerate(stages):
            symbols = stage.matcher.match(values)
            if symbols is not None:
                if rank:
                    stages.insert(0, stages.pop(rank))
                return stage, symbols
        stage, symbols = self._new_stage(position, values)
        stages.insert(0, stage)
        if len(stages) > _PLANS_KEPT and (oldest := stages.pop().plan) is not None:
            oldest.close()
        return stage, symbols

    def _new_stage(self, start: int, values: dict[str, Any]) -> tuple[Stage, tuple[int, ...]]:
        graph, history = self._graph, self._histories.setdefault(start, {})
        # A watcher wants whole steps, which a plan from disk does not have.
        archive = None if self._context.watcher or not _are_many(graph.nodes[start:]) else self._archive
        given = {name: values[name] for name in sorted(values.keys() - graph.constants.keys())} if archive else {}
        if archive is None or any(map(is_keyed_by_session, given.values())):
            return self._planned(start, values, history)
        place = graph.inputs, graph.outputs, start, situation(given, history), _log.isEnabledFor(logging.WARNING)
        if (draft := archive.read(place)) is not None:
            matcher = Matcher(draft.conditions)
            if (symbols := matcher.match(values)) is not None:
                matcher.add_to(history, values)
                _log.debug("read the plan of nodes %d to %d from disk", start, draft.end - 1)
                return Stage(draft, matcher, self._load(draft)), symbols
        with _warnings() as warnings:
            stage, symbols = self._planned(start, values, history)
        if _are_many(graph.nodes[start : stage.draft.end]) and not warnings:  # a later start must be warned too
            archive.write(place, stage.draft)
        return stage, symbols

    def _planned(self, start: int, values: Mapping[str, Any], history: History) -> tuple[Stage, tuple[int, ...]]:
        seen = Observations(values, history)
        draft = self._draft(start, values, seen)
        plan = self._load(draft)  # before the matcher, since loading adds guards
        return Stage(draft, Matcher(draft.conditions), plan), seen.finish()

    def _load(self, draft: Draft) -> Plan | None:
        if draft.blueprint is None:
            return None
        plan = Plan(draft.blueprint, draft.conditions.guards, self._context.device)
        self._context.plans_made += 1
        return plan

    def _draft(self, start: int, values: Mapping[str, Any], seen: Observations) -> Draft:
        graph, context = self._graph, self._context
        # A step on the host costs far less than a plan for each size, if it is allowed.
        foldable = Depends.NOTHING if context.host_fallback else Depends.SIZES
        lowering = Lowering(context.registry, context.device, context.options, context.compute_on_host, foldable)
        traced: dict[str, Any] = {}

        def lookup(name: str) -> Any:
            if name not in traced:
                traced[name] = constant(graph.constants[name]) if name in graph.constants else seen.lookup(name)
            return traced[name]

        end, obstacle = start, None
        while end < len(graph.nodes) and obstacle is None:
            node = graph.nodes[end]
            try:
                # A plan is tied to the length of each sequence that it sees, and a loop may change that every time.
                reads_sequence = any(isinstance(values.get(name), list) for name in node.reads)
                if reads_sequence and (context.control(node) or local_function(node)):
                    raise NeedsRunError
                traced.update(lowering.lower(node, lookup))
                end += 1
            except (NeedsRunError, NeedsHostError) as error:
                obstacle = type(error)(*error.args)  # a copy, without the frames that hold this run's values
        blueprint = None
        if end > start:
            made = [name for node in graph.nodes[start:end] for name in node.outputs]
            results = {name: traced[name] for name in made if graph.last_use.get(name, -1) >= end}
            wanted_next = [
                name for node in graph.nodes[end : end + 1] for name in node.reads if _is_small(results.get(name))
            ]
            checks = lowering.finish(list(results.values()))
            blueprint = draw_up(results, checks, wanted_next, seen, context.registry, context.device)
            _log.debug("planned nodes %d to %d with %d symbols", start, end - 1, len(seen.guards.symbols))
        end = max(end, start + 1)
        read = {name for node in graph.nodes[start:end] for name in node.reads if name in values}
        dead = tuple(name for name in read if graph.last_use[name] < end and name not in graph.constants)
        return Draft(seen.conditions, end, dead, blueprint, obstacle)


@contextlib.contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    records: list[logging.LogRecord] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            records.append(record)
        return True

    _log.addFilter(note)
    try:
        yield records
    finally:
        _log.removeFilter(note)


def _are_many(nodes: Sequence[Node]) -> bool:
    return sum(map(extent_of, nodes[:_FEWEST_ARCHIVED])) >= _FEWEST_ARCHIVED


def _is_small(value: Any) -> bool:
    """Whether a value may be a shape, a scale or a condition, which the next stage reads on the host."""
    if not isinstance(value, Tensor):
        return False
    return hint(value.size) <= _READ_BACK_ELEMENTS and (value.ndim <= 1 or not is_float(value.dtype))
