"""Writes a model as a folder that a web page can run. A plugin adds a target. The submodules are private."""

from glinfer.export._store import Store
from glinfer.export._targets import Compile, ExportTarget, Variant, linked, type_name

__all__ = ["Compile", "ExportTarget", "Store", "Variant", "linked", "type_name"]
