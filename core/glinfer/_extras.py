"""Finds glinfer's own plugins in the metadata of its extras, so that core need not name them."""

import functools
import re
from importlib import metadata

_NAME = re.compile(r"[\w.-]+")
_EXTRA = re.compile(r"""\bextra\s*==\s*["']([^"']+)""")


def normalized(distribution: str) -> str:
    """A distribution's name in the one form that all its spellings share."""
    return re.sub(r"[-_.]+", "-", distribution).lower()


def installed_version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def requirements(distribution: str) -> dict[str | None, list[str]]:
    """The names that an installed distribution requires for each of its extras, and under None always."""
    names: dict[str | None, list[str]] = {}
    for line in next((found.requires for found in metadata.distributions(name=distribution)), None) or ():
        extra = _EXTRA.search(line)
        names.setdefault(extra and extra[1], []).append(_NAME.findall(line)[0])
    return names


@functools.cache
def _ours_by_extra() -> dict[str | None, list[str]]:
    ours = {
        extra: [name for name in map(normalized, names) if name.startswith("glinfer-")]
        for extra, names in requirements("glinfer").items()
    }
    return {extra: names for extra, names in ours.items() if names}


def own_distributions() -> list[str]:
    """The distributions of this project that glinfer's extras install."""
    return list(dict.fromkeys(name for names in _ours_by_extra().values() for name in names))


def gpu_distributions() -> list[str]:
    """The distributions of the GPU backends. Theirs is the first extra that installs any of this project's."""
    return next(iter(_ours_by_extra().values()), [])


def how_to_install_gpu_backends() -> str:
    extra = next(iter(_ours_by_extra()), None)
    return f'pip install ".{f"[{extra}]" if extra else ""}" in a checkout of glinfer'
