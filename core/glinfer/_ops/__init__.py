"""The built-in operators. Each module lists its own in `OPERATORS`."""

import importlib
import pkgutil

from glinfer.contracts import Operator
from glinfer.hooks import hookimpl


@hookimpl
def glinfer_ops() -> list[Operator]:
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return [operator for module in modules for operator in getattr(module, "OPERATORS", ())]
