"""The built-in graph passes."""

from glinfer.hooks import Pass, hookimpl


@hookimpl
def glinfer_passes() -> list[Pass]:
    return []
