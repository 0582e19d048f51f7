"""Exports models into a site, has the page in pages/ do jobs with them in a browser, and keeps the outcomes."""

import base64
import copy
import functools
import os
import shutil
import traceback

import numpy as np
import onnx

from glinfer import dtypes
from glinfer._cli import main
from support import chromium, firefox
from support.environment import BACKENDS, ROOT, missing

_RENDERER = os.environ.get("GLINFER_TEST_CHROMIUM", "swiftshader")
#: The programs that each browser needs, and how to run a module in it.
BROWSERS = {
    "chromium": ({"chromium": chromium.CHROMIUM}, functools.partial(chromium.run_module, renderer=_RENDERER)),
    "firefox": ({"firefox": firefox.FIREFOX, "Xvfb": firefox.XVFB}, firefox.run_module),
}
#: An export target is tested along with the backend that has its shaders.
_BACKEND_OF = {"webgl1": "webgl1", "webgl2": "webgl2", "webgpu": "wgpu"}
_PAGES = ROOT / "tests/support/pages"


def targets_among(*targets):
    return [target for target in targets if _BACKEND_OF[target] in BACKENDS]


def quick_to_compile(target):
    """Options for a software renderer's shallow tiles. SwiftShader takes seconds over each of a GPU's."""
    return ["--limit=cores=2"] if target == "webgpu" else []


def require_browser(name):
    programs, run_module = BROWSERS[name]
    if absent := [program for program, path in programs.items() if path is None]:
        missing(f"the tests in {name} need {' and '.join(absent)} on PATH")
    return run_module


def decoded(result):
    """The arrays of a result that the page packed. A string is the message with which the run rejected."""
    assert not isinstance(result, str), result
    return [np.frombuffer(base64.b64decode(data), dtype).reshape(dims) for _, (dtype, dims, data) in result]


def _encoded(feeds, shaped):
    arrays = {name: np.asarray(x, dtypes.compute_type(x.dtype)) for name, x in feeds.items()}
    return {
        name: [str(x.dtype), base64.b64encode(x.tobytes()).decode(), x.shape if shaped else None]
        for name, x in arrays.items()
    }


class Visit:
    """With `shaped`, the page gets each feed as `{ data, dims }`. `options` are those of every export."""

    def __init__(self, folder, target, *options, shaped=False):
        self.folder, self.target, self.jobs, self.outcomes = folder, target, {}, {}
        self._options, self._shaped = options, shaped

    def export(self, name, model, *runs, limits=(), options=()):
        path = self.folder / f"{name}.onnx"
        onnx.save(model, path)
        options = [*self._options, *options, *(f"--limit={limit}" for limit in limits)]
        try:
            assert main(["export", str(path), "--target", self.target, "-o", str(self.folder / name), *options]) == 0
        except Exception:  # it fails this model's tests, and not all
            self.outcomes[name] = {"error": traceback.format_exc()}
        else:
            if runs:
                self.job(name, "run", name, *runs)

    def job(self, name, kind, folder, *runs, shaped=None, **more):
        runs = [_encoded(feeds, self._shaped if shaped is None else shaped) for feeds in runs]
        self.jobs[name] = {"kind": kind, "folder": folder, "target": self.target, "runs": runs, **more}

    def opened_in(self, run_module):
        """A copy that has the outcomes from one browser."""
        shutil.copytree(_PAGES, self.folder, dirs_exist_ok=True)
        visit = copy.copy(self)
        visit.outcomes = run_module(self.folder, _PAGES / "jobs.mjs", self.jobs, timeout=300) | self.outcomes
        return visit

    def __getitem__(self, name):
        assert "error" not in self.outcomes[name], self.outcomes[name]["error"]
        return self.outcomes[name]["value"]

    def outputs(self, name, run=0):
        return decoded(self[name][run])
