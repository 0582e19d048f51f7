"""The subcommands that take a model."""

import collections
import json
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glinfer import diagnostics
from glinfer._cli.arrays import flatten, read_inputs, write_outputs
from glinfer._cli.terminal import megabytes, milliseconds, say, show_json, show_table
from glinfer._frontend.files import read_model
from glinfer._session import InferenceSession
from glinfer.backend import DeviceInfo
from glinfer.diagnostics._trial import open_trial
from glinfer.dtypes import Array
from glinfer.errors import GlinferError, InputError

_NODES_SHOWN, _VALUES_SHOWN = 6, 6


def run(arguments: Namespace) -> None:
    inputs, options = _inputs(arguments), _options(arguments)

    def compute(session: InferenceSession, feeds: Mapping[str, Any]) -> None:
        names = arguments.only or [output.name for output in session.get_outputs()]
        arrays = dict(flatten(dict(zip(names, session.run(names, feeds), strict=True))))
        if arguments.output:
            write_outputs(arguments.output, arrays)
        _show_outputs(session.device, arrays, arguments.json)

    if arguments.shape:
        with open_trial(arguments.model, inputs, dict(arguments.shape), options) as trial:
            compute(trial.session, trial.feeds)
    else:
        with InferenceSession(arguments.model, **options) as session:
            lacking = [x.name for x in session.get_inputs() if "optional" not in x.type]
            if lacking and not inputs:
                raise InputError(f"give the inputs {lacking} with -i, or generate them with --shape")
            compute(session, inputs)


def _show_outputs(device: DeviceInfo, arrays: Mapping[str, Array], as_json: bool) -> None:
    if as_json:
        show_json({"device": device, "outputs": {k: {"dtype": x.dtype, "shape": x.shape} for k, x in arrays.items()}})
        return
    for name, array in arrays.items():
        values = np.array2string(array.ravel(), max_line_width=10**6, precision=5, threshold=_VALUES_SHOWN)
        say(f"{name}: {array.dtype} {list(array.shape)} = {values}")


def inspect(arguments: Namespace) -> None:
    report = diagnostics.inspect(arguments.model, **_keywords(arguments))
    if arguments.shaders:
        _write_shaders(arguments.shaders, report.launches)
    if arguments.json:
        show_json(report)
        return
    show_table(
        ["node", "where", "why", "launches"],
        [(x.node, x.where, x.reason, _first([str(n) for n in x.launches])) for x in report.nodes],
    )
    show_table(
        [">launch", "kernel", "writes", "nodes"],
        [(n, x.kernel, list(x.shape), _first(x.nodes)) for n, x in enumerate(report.launches)],
    )
    places = collections.Counter(x.where for x in report.nodes)
    _say_setting(report.device, report.inputs)
    say(f"nodes: {places['device']} on the device, {places['host']} on the host, {places['folded']} folded")
    say(f"matrix units: {report.matrix_units}")
    say(f"launches: {len(report.launches)}, plans: {report.plans}")
    say(f"device memory: {megabytes(report.held_bytes)} held, {megabytes(report.peak_bytes)} at the peak")


def _write_shaders(folder: Path, launches: Sequence[diagnostics.Launch]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for position, launch in enumerate(launches):
        for part, shader in enumerate(launch.shaders):
            name = f"{position:04}_{launch.kernel}{f'_{part}' if part else ''}.{shader.extension}"
            (folder / re.sub(r"[^\w.]", "_", name)).write_text(shader.text, encoding="utf-8")


def profile(arguments: Namespace) -> None:
    report = diagnostics.profile(arguments.model, runs=arguments.runs, **_keywords(arguments))
    if arguments.trace:
        arguments.trace.write_text(json.dumps(report.trace()))
    if arguments.json:
        show_json(report)
        return
    rows = [
        (
            x.kernel,
            x.calls,
            milliseconds(x.seconds),
            f"{x.seconds / (report.seconds or 1):.1%}",
            f"{x.flops_per_second / 1e9:.1f}" if x.flops else "",
            f"{x.bytes_per_second / 1e9:.1f}",
            _first(x.nodes),
        )
        for x in sorted(report.kernels, key=lambda x: -x.seconds)
    ]
    show_table(["kernel", ">calls", ">ms", ">share", ">GFLOP/s", ">GB/s", "nodes"], rows)
    _say_setting(report.device, report.inputs)
    say(f"device time: {milliseconds(report.seconds)} ms in {len(report.kernels)} kernels")
    if report.host_nodes:
        say(f"on the host, and not timed: {_first(list(report.host_nodes))}")


def check(arguments: Namespace) -> None:
    keywords = {"oracle": arguments.oracle, "tolerance": arguments.tolerance, **_keywords(arguments)}
    report = diagnostics.check(arguments.model, **keywords)
    if arguments.json:
        show_json(report)
    else:
        rows = [(x.name, _error(x), "ok" if x.passed else "DIFFERS") for x in report.outputs]
        show_table(["output", ">error", f"against {report.oracle}, to {report.tolerance:g}"], rows)
        _say_setting(report.device, report.inputs)
    if value := report.first_value:
        raise GlinferError(f"the first node that differs is {report.first_node}: {value.name!r}, error {_error(value)}")


def _error(difference: diagnostics.Difference) -> str:
    return "in shape, type, NaN or infinity" if difference.error is None else f"{difference.error:.1e}"


def bench(arguments: Namespace) -> None:
    report = diagnostics.bench(arguments.model, runs=arguments.runs, **_keywords(arguments))
    if arguments.json:
        show_json(report)
        return
    times = {
        "load": report.load,
        "first run": report.first_run,
        f"fastest of {report.runs}": report.fastest,
        "median": report.median,
        "90th percentile": report.p90,
    }
    show_table(["", ">ms"], [(name, milliseconds(seconds)) for name, seconds in times.items()])
    _say_setting(report.device, report.inputs)
    say(f"device memory: {megabytes(report.peak_bytes)} at the peak")


def tune(arguments: Namespace) -> None:
    report = diagnostics.tune(arguments.model, trials=arguments.trials, **_keywords(arguments))
    if arguments.json:
        show_json(report)
        return
    say(f"kernels: {milliseconds(report.before)} ms by default, and {milliseconds(report.after)} ms tuned")
    _say_setting(report.device, report.inputs)


def prepare(arguments: Namespace) -> None:
    with InferenceSession(arguments.model, **_options(arguments)) as session:
        cache = session._plan_cache
        assert cache is not None
        if reason := cache.obstacle():
            raise GlinferError(f"nothing would be stored: {reason}")
        session.prepare(dict(arguments.size))
        if not cache.in_use:
            raise GlinferError(f"nothing was stored: {cache.failure or 'the model has nothing to plan'}")
        if arguments.json:
            show_json({"device": session.device, "plans": cache.in_use})
        else:
            say(f"plans stored for {session.device.name} ({session.device.backend}): {cache.in_use}")


def _inputs(arguments: Namespace) -> dict[str, Array]:
    if not arguments.input:
        return {}
    graph = read_model(arguments.model).graph
    weights = {tensor.name for tensor in graph.initializer}
    return read_inputs(arguments.input, [value.name for value in graph.input if value.name not in weights])


def _options(arguments: Namespace) -> dict[str, Any]:
    chosen = {"backend": arguments.backend, "device": arguments.device, "host_fallback": not arguments.no_host_fallback}
    return chosen | dict(arguments.option)


def _keywords(arguments: Namespace) -> dict[str, Any]:
    return {**_options(arguments), "inputs": _inputs(arguments), "shapes": dict(arguments.shape)}


def _say_setting(device: DeviceInfo, inputs: Mapping[str, Sequence[int]]) -> None:
    say(f"device: {device.name} ({device.backend})")
    say(f"inputs: {_first([f'{name} {list(shape)}' for name, shape in inputs.items()])}")


def _first(items: Sequence[str]) -> str:
    rest = len(items) - _NODES_SHOWN
    return ", ".join(items[:_NODES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
