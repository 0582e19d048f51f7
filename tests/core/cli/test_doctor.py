"""`glinfer doctor`'s self-test and advice, and which device each command takes where there is no GPU."""

import dataclasses
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from glinfer import _numpy_backend, _registry
from glinfer._cli import doctor, main
from glinfer._cli.self_test import SelfTest
from glinfer.backend import Backend, DeviceInfo
from support.environment import require
from support.models import make_model, noise


def examined(backend):
    return doctor._examine(backend, SelfTest())


def test_the_self_test_runs_each_kind_of_kernel(compute_backend):
    test, kernels = SelfTest(), Counter()
    with test.open(compute_backend) as session:
        session._context.watcher = lambda plan, *_: kernels.update(step.kernel.name for step in plan.schedule.steps)
        assert test.wrong_outputs(session) == []
    assert kernels.keys() == {"map", "reduce", "gemm", "softmax", "norm", "attention"}
    assert kernels["gemm"] == 3 and kernels["reduce"] == 2


def test_a_driver_that_reports_too_little_memory_fails_the_self_test(compute_backend, monkeypatch):
    backends = _registry.installed().backends
    real = backends[compute_backend]
    starved = dataclasses.replace(real, open=lambda options: real.open({**options, "limits": {"memory_bytes": 2**20}}))
    monkeypatch.setitem(backends, compute_backend, starved)
    assert "memory" in examined(starved)["error"]


@pytest.mark.parametrize("fault", [np.nan, 1.01])
def test_the_self_test_names_a_kernel_that_is_wrong(monkeypatch, fault):
    run = _numpy_backend._Program.run

    def faulty(*arguments):
        return [y * np.float32(fault) if y.shape == (1, 16, 10, 10) else y for y in run(*arguments)]

    monkeypatch.setattr(_numpy_backend._Program, "run", faulty)
    assert examined(_registry.installed().backends["numpy"])["error"].endswith("CPU: convolution")


def report(kind, error=None):
    return {"backend": "some", "devices": [DeviceInfo("some", 0, "A card", kind)], "error": error}


@pytest.mark.parametrize(
    ("platform", "words"), [("linux", "apt install"), ("win32", "maker"), ("darwin", "macOS"), ("freebsd14", "driver")]
)
def test_the_advice_fits_the_platform(monkeypatch, platform, words):
    monkeypatch.setattr(doctor, "sys", SimpleNamespace(platform=platform))
    advice = doctor._advice([report("software")])
    assert words in advice and ("apt" in advice) == (platform == "linux")


def test_the_advice_tells_a_faulty_gpu_from_none():
    assert "A card failed the self-test" in doctor._advice([report("discrete", "wrong results")])
    assert "Ready" in doctor._advice([report("discrete", "wrong results"), report("integrated")])
    assert 'pip install ".[gl]"' in doctor._advice([report("host") | {"backend": "numpy"}])


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("run", "host"),
        ("bench --runs 1", "host"),
        ("run --no-host-fallback", "software"),
        ("inspect", "software"),
        ("check", "software"),
        ("profile --runs 1", "software"),
        ("tune --trials 1", "software"),
    ],
)
def test_with_no_gpu_only_the_commands_that_examine_shaders_take_a_software_renderer(
    command, kind, tmp_path, monkeypatch, capsys
):
    backends = _registry.installed().backends
    gl = backends[require("gl")]
    if not (renderers := [info for info in gl.devices() if info.kind == "software"]):
        pytest.skip("there is no software renderer")
    only = {"numpy": backends["numpy"], "gl": Backend("gl", lambda: renderers, gl.open)}
    monkeypatch.setattr(_registry.installed(), "backends", only)
    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path))
    onnx.save(make_model("y = Neg(x)", {"x": noise(4)}), tmp_path / "m.onnx")
    assert main([*command.split(), str(tmp_path / "m.onnx"), "--shape", "x=4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["device"]["kind"] == kind
