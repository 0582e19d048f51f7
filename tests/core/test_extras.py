"""Core names none of its plugins or their backends, and finds them through the metadata of its extras."""

import re

import pytest

import glinfer
from glinfer import _extras
from glinfer._registry import Plugin
from support.environment import ROOT
from support.models import make_model, noise

RELU = make_model("y = Relu(x)", {"x": noise(2)})
#: A name after a bar is part of a regular expression for the drivers' libraries.
BACKENDS = r"(?<![\w|-])(vulkan|gl|gles|gl33|wgpu|webgl\d?)\b"


def test_core_names_no_plugin_and_no_backend_of_theirs():
    plugins = [f"glinfer[-_]{path.parent.name.replace('_', '[-_]')}" for path in ROOT.glob("plugins/*/setup.cfg")]
    names = re.compile("|".join([BACKENDS, "wgpu_gl", "webgl_compat", *plugins]))
    files = list(ROOT.glob("core/glinfer/**/*.py"))
    assert plugins and files
    assert [(path.name, found[0]) for path in files for found in names.finditer(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    ("origin", "is_ours"),
    [("glinfer-wgpu-gl", True), ("Glinfer_WebGL.compat", True), ("glinfer-acme", False), ("rich", False)],
)
def test_our_plugins_are_those_that_our_extras_install(origin, is_ours):
    assert Plugin("some", origin, object).is_ours == is_ours


@pytest.mark.parametrize(("version", "is_told"), [(None, True), ("0.1.0", False)], ids=["core alone", "all installed"])
def test_a_missing_backend_names_the_extra_unless_that_is_installed(monkeypatch, version, is_told):
    monkeypatch.setattr(_extras, "installed_version", lambda _: version)
    with pytest.raises(glinfer.GlinferError, match="no backend 'metal'") as caught:
        glinfer.InferenceSession(RELU, "metal")
    assert ('not installed: run pip install ".[gl]"' in str(caught.value)) == is_told
