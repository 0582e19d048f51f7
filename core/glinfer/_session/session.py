"""InferenceSession."""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from onnx import ModelProto

from glinfer._executor.draws import Draws, may_draw
from glinfer._executor.plan_cache import PlanCache
from glinfer._executor.runner import Context, MustPlanError, Runner
from glinfer._frontend.files import ModelSource
from glinfer._frontend.graph import Graph
from glinfer._frontend.model import Model, load
from glinfer._frontend.schemas import find_schema
from glinfer._registry import Registry
from glinfer._session.devices import open_device
from glinfer._session.feeds import Feeds, Foreign, listed
from glinfer._session.interface import ModelMetadata, NodeArg
from glinfer._session.options import Options, several
from glinfer._session.preparing import Preparation
from glinfer._session.results import Results
from glinfer.backend import Device, DeviceInfo, ProgramDevice
from glinfer.errors import BackendError, GlinferError, InputError, ModelError, UnsupportedError

#: How many different choices of outputs and overridden initializers keep their plans.
_RUNNERS_KEPT = 8
_Result = TypeVar("_Result")
_FIRST_IR_WITH_OVERRIDES = 4
_NO_TARGETS: Mapping[str, Any] = {}
_live: weakref.WeakSet[InferenceSession] = weakref.WeakSet()


class InferenceSession:
    """A model, opened on a device. Any thread may use it, and its runs take turns.

    `model` is a path, bytes or an `onnx.ModelProto`. `backend` is "auto" or a backend's name, and `device` an index
    or part of a name. With `host_fallback=False`, a node that would be computed on the host raises. `plugins` adds
    modules, module names or operators to this session alone, and `block_plugins` names installed ones to leave out.
    `max_loop_iterations` bounds every Loop. `transform` changes the session's copy of the model in place, with no
    need to load its large weights, which appear as external data. Other keywords go to the backend.
    """

    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        host_fallback: bool = True,
        *,
        device: int | str | None = None,
        precision: str = "float32",
        plugins: Iterable[object] = (),
        block_plugins: Iterable[str] = (),
        max_loop_iterations: int | None = None,
        transform: Callable[[ModelProto], object] | None = None,
        **backend_options: Any,
    ) -> None:
        added, blocked = several(plugins), several(block_plugins)
        options = Options(
            backend, host_fallback, device, precision, added, blocked, max_loop_iterations, backend_options
        )
        try:
            self._open(load(model, transform), options)
        except GlinferError:
            raise
        except Exception as error:
            raise _as_glinfer_error(error) from error

    def _open(self, model: Model, options: Options) -> None:
        registry = options.registry()
        _check_operators(model, registry)
        graph = model.read_graph()
        shared = {**options.shared(), "layouts": registry.layouts}
        device = open_device(registry, options.backend, shared, options.of_backend.keys(), options.host_fallback)
        draws = Draws() if may_draw(use.op_type for use in model.operators) else None
        shared = {**shared, "longest_recurrence": device.longest_recurrence}
        self._context = Context(registry, device, shared, options.host_fallback, draws=draws)
        self._context.frees_all_axes = _takes_any_size(model, registry, device)
        self._finalizer = weakref.finalize(self, _release, self._context)
        self._options, self._proto = options, model.proto
        settings = options.host_fallback, options.precision, options.max_loop_iterations, self._context.frees_all_axes
        self._plan_cache: PlanCache | None = PlanCache(model, graph, registry, device, settings)
        self._loaded: tuple[Model, Graph] | None = model, graph
        self._outputs = dict.fromkeys(graph.outputs)
        self._all_outputs = graph.outputs
        overridable = model.proto.ir_version >= _FIRST_IR_WITH_OVERRIDES
        inputs = [value for value in graph.proto.input if overridable or value.name not in graph.constants]
        self._defaults = {value.name for value in inputs if value.name in graph.constants}
        self._feeds = Feeds(inputs, self._defaults, device)
        self._inputs = inputs
        self._runners: dict[tuple[frozenset[str], tuple[str, ...]], Runner] = {}
        self._lock = threading.RLock()
        self._forked_in_a_run = False
        _live.add(self)

    @property
    def device(self) -> DeviceInfo:
        """The backend and the device in use."""
        return self._context.device.info

    @property
    def host_nodes(self) -> dict[str, str]:
        """The nodes that have run on the host so far, each with the reason."""
        return dict(self._context.host_nodes)

    @property
    def plugin_failures(self) -> dict[str, str]:
        """The broken plugins, each with what is wrong."""
        return self._context.registry.failures

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        return [NodeArg.of(value) for value in self._inputs if value.name not in self._defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have an initializer, and so need not be fed."""
        return [NodeArg.of(value) for value in self._inputs if value.name in self._defaults]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._proto.graph.output]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._proto)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        keep_on_device: Collection[str] = (),
        into: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as new arrays.

        Those in `keep_on_device` are DeviceTensors, which any session can be fed. `into` maps outputs to arrays, or
        to the device's own buffers or textures: each is written there, and its target stands in its place.
        """
        try:
            names = self._all_outputs if output_names is None else self._known(output_names) or self._all_outputs
            kept = self._known(keep_on_device) if keep_on_device else ()
            targets = _NO_TARGETS if into is None else self._targets(into)
            values, overridden = self._feeds.check(input_feed)
            # Taken outside the device's thread, which then never waits, and which finishes a run that Ctrl-C left.
            with self._lock:
                self._check_usable()
                if self._context.draws is not None:
                    self._context.draws.next_run()
                return self._warm_or_cold(lambda: self._run(names, values, overridden, kept, targets))
        except GlinferError:
            raise
        except Exception as error:
            raise _as_glinfer_error(error) from error

    async def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        keep_on_device: Collection[str] = (),
        into: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """`run`, on another thread. A run that is cancelled still goes to its end."""
        import asyncio  # slow to import, and free once a loop is running

        return await asyncio.to_thread(self.run, output_names, input_feed, keep_on_device=keep_on_device, into=into)

    def prepare(
        self, sizes: Mapping[str, int | tuple[int, int]] | None = None, *, output_names: Sequence[str] | None = None
    ) -> None:
        """Plan and compile ahead, so that no run with sizes in these ranges waits for that. Other sizes still run.

        `sizes` maps names of the model's axes to their least and greatest values, or to one value. `output_names`
        are those that the runs will ask for.
        """
        try:
            names = self._all_outputs if output_names is None else self._known(output_names) or self._all_outputs
            plain = [value for value in self._inputs if value.name not in self._defaults]
            with self._lock:
                self._check_usable()
                runner = self._runner(frozenset(names), ())
                Preparation(plain, sizes or {}, runner, self._context, self._warm_or_cold).prepare()
        except GlinferError:
            raise
        except Exception as error:
            raise _as_glinfer_error(error) from error

    def _seed_from(self, seeds: random.Random | None) -> None:
        """Before the first run, say where random operators that have no seed take one."""
        self._context.options = {**self._context.options, "seeds": seeds}
        self._context.draws = self._context.draws and Draws(seeds)

    def _known(self, output_names: Iterable[str]) -> tuple[str, ...]:
        names = several(output_names)
        if unknown := [name for name in names if not isinstance(name, str) or name not in self._outputs]:
            raise InputError(f"the model has no output {listed(unknown)}: its outputs are {listed(self._outputs)}")
        return names

    def _targets(self, into: object) -> dict[str, Any]:
        if not isinstance(into, Mapping):
            raise InputError(f"into must be a dict from the names of outputs to targets, not {type(into).__name__}")
        return dict(zip(self._known(into), into.values(), strict=True))

    def _check_usable(self) -> tuple[Model, Graph]:
        if self._loaded is None:
            raise GlinferError("the session is closed")
        if self._forked_in_a_run:
            raise BackendError("this process was forked while the session was running: start workers with spawn")
        return self._loaded

    @property
    def _graph(self) -> Graph:
        return self._check_usable()[1]

    def _warm_or_cold(self, run: Callable[[], _Result]) -> _Result:
        """Make a run on the device's thread. One that needs a new plan begins again on this thread, if it can."""
        context, device = self._context, self._context.device

        def warm() -> _Result:
            context.is_off_thread = False
            context.may_begin_again = isinstance(device, ProgramDevice) and device.plans_off_thread
            return run()

        try:
            return device.call(warm)
        except MustPlanError as error:
            (size_has_changed,) = error.args
        context.is_off_thread, context.may_begin_again = True, False
        if size_has_changed:
            context.widen()
        return run()

    def _run(
        self,
        names: tuple[str, ...],
        values: dict[str, Any],
        overridden: tuple[str, ...],
        kept: tuple[str, ...],
        targets: Mapping[str, Any],
    ) -> list[Any]:
        device, adopted = self._context.device, []
        if self._context.draws is not None:
            self._context.draws.begin_again()
        for name, value in values.items():
            if type(value) is Foreign:
                values[name] = value.adopt(device)
                adopted.append(values[name])
        results = Results(device, values.values(), adopted)
        if not (kept or targets):
            return list(map(results.to_host, self._compute(names, overridden, values, frozenset(names))))
        wanted = (*names, *(name for name in targets if name not in names))
        to_host = frozenset(names).difference(kept, targets)
        made = zip(wanted, self._compute(wanted, overridden, values, to_host), strict=True)
        # Everything is taken before anything is written, since a target may also be a feed.
        taken = [results.to_host(value) if name in to_host else results.keep(value) for name, value in made]
        for position, name in enumerate(wanted if targets else ()):
            if name in targets:
                taken[position] = results.write(name, taken[position], targets[name])
        return taken[: len(names)]

    def _compute(
        self, names: tuple[str, ...], overridden: tuple[str, ...], values: dict[str, Any], to_host: frozenset[str]
    ) -> list[Any]:
        runner = self._runner(frozenset(names), overridden)
        try:
            made = runner.run(values, to_host)
        except ModelError as error:
            if disagreement := self._feeds.disagreement(values):
                raise InputError(f"{disagreement}, and {error}") from error
            raise
        if names == runner.graph.outputs:
            return made
        by_name = dict(zip(runner.graph.outputs, made, strict=True))
        return [by_name[name] for name in names]

    def _runner(self, names: frozenset[str], overridden: tuple[str, ...]) -> Runner:
        runner = self._runners.pop((names, overridden), None)
        if runner is None:
            graph = self._graph.select(tuple(name for name in self._outputs if name in names), overridden)
            runner = Runner(graph, self._context, self._plan_cache, is_main=True)
        self._runners[names, overridden] = runner
        if len(self._runners) > _RUNNERS_KEPT:
            self._runners.pop(next(iter(self._runners))).close()
        return runner

    def close(self) -> None:
        """Wait for any run, then free the plans, the weights and the device. Closing again does nothing."""
        with self._lock:
            if self._loaded is None:
                return
            self._loaded = self._plan_cache = None
            try:
                with contextlib.suppress(BackendError):  # a device that is lost, or the parent's, has nothing to free
                    self._context.device.call(self._free)
            finally:
                self._runners = {}
                self._finalizer()

    def _free(self) -> None:
        for runner in self._runners.values():
            runner.close()
        self._context.close()
        self._finalizer()  # within the call, since a caller's own context has no thread that could do it later

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Model, Options]:
        model, _ = self._check_usable()
        options = self._options.portable()
        for name, value in options.of_backend.items():
            try:
                pickle.dumps(value)
            except Exception as error:
                raise InputError(f"a session with the option {name} cannot be pickled: {error}") from error
        return model, options

    def __setstate__(self, state: tuple[Model, Options]) -> None:
        self._open(*state)

    def __repr__(self) -> str:
        state = "closed" if self._loaded is None else f"on {self.device.backend}: {self.device.name}"
        return f"<InferenceSession {self._proto.graph.name!r}, {state}>"


def _takes_any_size(model: Model, registry: Registry, device: Device) -> bool:
    """Whether plans can be for all sizes. A kernel that names its backends may count on symbols of a narrow range."""
    if not (isinstance(device, ProgramDevice) and device.has_variants):
        return False
    used = {use.domain for use in model.operators}
    for plugin in (plugin for plugin in registry.plugins if not plugin.is_ours):
        is_used = any(operator.domain in used for operator in plugin.adds("glinfer_ops"))
        for kernel in plugin.adds("glinfer_kernels"):
            names_it = device.takes(kernel) and device.families[0] not in kernel.backends
            if names_it and (is_used or kernel.primitive.__module__.startswith("glinfer.")):
                return False
    return True


def _check_operators(model: Model, registry: Registry) -> None:
    # A plan from disk needs no operator, so ours are imported only if they must be. A stranger's faults are told now.
    if all(plugin.is_ours for plugin in registry.plugins) and all(find_schema(*use) for use in model.operators):
        return
    operators = registry.operators
    unknown = [
        use
        for use in model.operators
        if not any(contract.since <= use.opset for contract in operators.get((use.domain, use.op_type), ()))
        if find_schema(*use) is None
    ]
    if unknown:
        names = ", ".join(f"{use.op_type} (domain {use.domain or 'ai.onnx'}, opset {use.opset})" for use in unknown)
        cure = "A plugin can add them"
        if any(use.domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc") for use in unknown):
            cure = (
                "onnxruntime has rewritten it for one machine's memory layout: use the original model, or save it "
                "again with graph_optimization_level at ORT_ENABLE_EXTENDED"
            )
        raise UnsupportedError(registry.explain(f"{model.name} has unknown operators: {names}. {cure}"))


def _as_glinfer_error(error: Exception) -> GlinferError:
    if isinstance(error, MemoryError):
        return BackendError(f"out of host memory: {error}")
    # The deepest frame outside the libraries is glinfer's or a plugin's, and so says whose fault it is.
    place = "glinfer"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in (*sys.stdlib_module_names, "numpy", "onnx"):
            place = f"{module}.{frame.f_code.co_qualname}"
    return GlinferError(f"an internal error in {place}: {error!r}")


def _release(context: Context) -> None:
    """Any thread may do this, a collector's too."""
    context.forget()
    context.device.close()


def _after_fork() -> None:
    for session in _live:
        if session._lock.acquire(blocking=False):
            session._lock.release()
        else:  # its holder did not come along
            session._lock, session._forked_in_a_run = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
