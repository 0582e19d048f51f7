import importlib.util

import pytest

from support.decoders import write_folder
from support.environment import BACKENDS

# Only core is installed where only its own backend is tested.
if BACKENDS == ["numpy"] and not importlib.util.find_spec("glinfer_text"):
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "模型 folder")
