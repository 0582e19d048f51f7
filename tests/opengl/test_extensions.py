"""An extension is used only if its functions can be loaded too."""

import pytest

import glinfer
from support.environment import require
from support.models import make_model, noise

glinfer_opengl = pytest.importorskip("glinfer_opengl")


def test_an_extension_that_is_listed_without_its_functions_is_not_used():
    with glinfer.InferenceSession(make_model("y = Relu(x)", {"x": noise(1)}), require("gl")) as session:
        driver = session._context.device.driver

        def provides(hidden):
            context = glinfer_opengl.Context(lambda name: None if name == hidden else driver.context._address_of(name))
            context.extensions = frozenset({"GL_ARB_sync"})
            return context.provides(["FenceSync", "DeleteSync"], GL_ARB_sync="")

        assert driver.call(lambda: [provides(None), provides("glDeleteSync")]) == [True, False]
