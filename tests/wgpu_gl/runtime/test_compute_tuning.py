"""`glinfer tune`, and the disk cache that keeps its results and compiled programs."""

import dataclasses
import json
import os
import threading
from unittest import mock

import onnx
import pytest

import glinfer
from glinfer import diagnostics
from glinfer._cli import main
from glinfer.backend import DeviceInfo
from support.models import assert_close, make_model, noise

pytest.importorskip("glinfer_wgpu_gl")
from glinfer.backend import DiskCache
from glinfer_wgpu_gl._runtime.autotuning import Autotuner

A, B = noise(40, 64), noise(64, 48)
MODEL = make_model("y = MatMul(a, b)", {"a": A}, {"b": B})
CARD = DeviceInfo("gl", 0, "a card", "discrete", "1.0")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def tiling_taken(backend):
    with glinfer.InferenceSession(MODEL, backend=backend) as session:
        steps = []
        session._context.watcher = lambda plan, *_: steps.extend(plan.schedule.steps)
        assert_close(session.run(None, {"a": A}), [A @ B])
    return dataclasses.astuple(steps[0].primitive.tiling)


def tune_with_clock(backend, seconds_by_trial):
    """Tune as if the product took the given times, and give the tilings that were tried."""
    tried, record = {}, Autotuner.record

    def with_clock(self, trial, choices, seconds):
        (choice,) = choices
        tried[trial] = choice.parameters
        record(self, trial, choices, dict.fromkeys(seconds, seconds_by_trial[trial] / len(choice.steps)))

    with mock.patch.object(Autotuner, "record", with_clock):
        diagnostics.tune(MODEL, backend=backend, trials=len(seconds_by_trial))
    return tried


def test_later_sessions_take_the_clearly_fastest_tiling(compute_backend):
    default = tiling_taken(compute_backend)
    tried = tune_with_clock(compute_backend, [1.0, 0.5, 0.499])
    assert tried[0] == default and len(set(tried.values())) == 3
    assert tiling_taken(compute_backend) == tried[1]
    tune_with_clock(compute_backend, [2.0, 3.0])  # tuning again forgets the old times
    assert tiling_taken(compute_backend) == default


def test_damaged_tuning_gives_the_default(compute_backend, folder):
    tried = tune_with_clock(compute_backend, [1.0, 0.5])
    (path,) = (folder / "tuning").iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    assert tiling_taken(compute_backend) == tried[0]


def test_the_command_reports_both_times(compute_backend, tmp_path, folder, capsys):
    onnx.save(MODEL, tmp_path / "m.onnx")
    assert main(["tune", str(tmp_path / "m.onnx"), "--backend", compute_backend, "--trials", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["inputs"] == {"a": [40, 64]} and report["before"] > 0 and report["after"] > 0
    assert len(list((folder / "tuning").iterdir())) == 1


def test_tuning_that_cannot_be_stored_is_an_error(compute_backend, folder):
    folder.write_text("a file")
    with pytest.raises(glinfer.GlinferError, match="GLINFER_CACHE_DIR"):
        diagnostics.tune(MODEL, backend=compute_backend, trials=1)


def test_a_backend_with_no_choices_says_so():
    with pytest.raises(glinfer.GlinferError, match="numpy has nothing to tune"):
        diagnostics.tune(MODEL, backend="numpy")


def test_entries_belong_to_one_driver():
    DiskCache(CARD, "programs").write({"key": b"data"})
    assert DiskCache(CARD, "programs").read("key") == b"data"
    assert DiskCache(DeviceInfo("gl", 0, "a card", "discrete", "1.1"), "programs").read("key") is None


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_only_their_owner_can_read_entries(folder):
    DiskCache(CARD, "programs").write({"key": b"data"})
    assert [path.stat().st_mode & 0o077 for path in (folder / "programs").iterdir()] == [0]


def test_readers_see_whole_entries_while_others_write():
    cache, values = DiskCache(CARD, "programs"), [bytes([n]) * 200_000 for n in range(4)]
    cache.write({"key": values[0]})
    writers = [threading.Thread(target=lambda v=v: [cache.write({"key": v}) for _ in range(20)]) for v in values]
    for writer in writers:
        writer.start()
    seen = {cache.read("key") for _ in range(100)}
    for writer in writers:
        writer.join()
    assert seen <= set(values)
