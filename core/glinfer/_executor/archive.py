"""Keeps a session's plans on disk, so that a later process need not plan. Whatever fails, it plans as usual."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import glinfer
from glinfer._executor import pickling
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.model import Model
from glinfer._frontend.schemas import local_function
from glinfer._registry import Plugin, Registry
from glinfer.backend import Device
from glinfer.ir import Constant

_log = logging.getLogger("glinfer")
#: With more weights than this for each node, hashing them takes longer than planning.
_MAX_BYTES_PER_NODE = 1 << 24
_HASHED_AT_ONCE = 1 << 22


class Archive:
    """A plan is filed under all that it was made from: the model with its weights, the code and the settings."""

    def __init__(self, model: Model, graph: Graph, registry: Registry, device: Device, settings: object) -> None:
        self._model, self._graph = model, graph
        self._registry, self._device, self._settings = registry, device, settings
        self._packages = "glinfer", type(device).__module__.partition(".")[0]
        self._digests: dict[tuple[str, int, int], bytes] = {}

    def read(self, place: object) -> Any:
        """What was written at a place, which is anything whose `repr` is the same in each process. Or None."""
        try:
            if (files := self._device._plans_on_disk()) and self._applies and (data := files.read(self._key(place))):
                return pickling.loads(zlib.decompress(data), self._weights, self._packages)
        except Exception as error:
            _log.debug("could not read a plan: %r", error)
        return None

    def write(self, place: object, plan: object) -> None:
        try:
            if (files := self._device._plans_on_disk()) and self._applies and self._runs_its_source():
                files.write({self._key(place): zlib.compress(pickling.dumps(plan, self._weights), 1)})
        except Exception as error:
            _log.debug("could not keep a plan: %r", error)

    @functools.cached_property
    def _applies(self) -> bool:
        nbytes = sum(size for _, _, size in self._model.storage.pieces)
        strangers = [plugin for plugin in self._registry.plugins if not plugin.is_ours]
        return (
            nbytes <= _MAX_BYTES_PER_NODE * sum(map(extent_of, self._graph.nodes))
            and not any(map(self._has_a_say, strangers))
            and self._runs_its_source()
        )

    def _runs_its_source(self) -> bool:
        """Not so after an upgrade under a live process, nor where there is no source, as in a frozen application."""
        changes = [[max(s.st_mtime, s.st_ctime) for s in map(Path.stat, _sources(name))] for name in self._packages]
        return all(times and max(times) < glinfer._IMPORTED_AT for times in changes)

    def _has_a_say(self, plugin: Plugin) -> bool:
        """Whether it may shape a plan. No key could cover all that a stranger's code depends on."""
        used = {use.domain for use in self._model.operators} | {""}  # the bodies of functions use ONNX's own
        return (
            any(operator.domain in used for operator in plugin.adds("glinfer_ops"))
            or any(self._device.info.backend in kernel.backends for kernel in plugin.adds("glinfer_kernels"))
            or bool(plugin.adds("glinfer_passes"))
        )

    @functools.cached_property
    def _weights(self) -> list[Constant]:
        return list(_constants_in(self._graph))

    @functools.cached_property
    def _origin(self) -> str:
        structure = hashlib.sha256(self._model.proto.SerializeToString(deterministic=True)).hexdigest()
        plugins = [plugin.name for plugin in self._registry.plugins if plugin.is_ours]
        code = sys.version, np.__version__, onnx.__version__, *map(_source_digest, self._packages)
        return repr((structure, plugins, code, self._settings))

    def _key(self, place: object) -> str:
        return f"{self._origin}\n{self._weights_digest()}\n{place!r}"

    def _weights_digest(self) -> str:
        """Of all the data outside the model's structure that has been located, as planning may locate more."""
        pieces = self._model.storage.pieces
        if new := [piece for piece in pieces if piece not in self._digests]:
            parts = [(piece, start) for piece in new for start in range(0, piece[2] or 1, _HASHED_AT_ONCE)]
            views = (pieces[piece]()[start : start + _HASHED_AT_ONCE] for piece, start in parts)
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                hashes = list(pool.map(hashlib.sha256, views))
            for (piece, _), one in zip(parts, hashes, strict=True):
                self._digests[piece] = self._digests.get(piece, b"") + one.digest()
        return hashlib.sha256(repr(sorted(self._digests.items())).encode()).hexdigest()


def _constants_in(graph: Graph) -> Iterator[Constant]:
    yield from graph.constants.values()
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _constants_in(subgraph)


def extent_of(node: Node) -> int:
    """About how many nodes it stands for, with those of its subgraphs or its function."""
    inner = [x for graph in node.subgraphs for x in graph.nodes]
    function = local_function(node)
    return 1 + sum(map(extent_of, inner)) + (len(function.node) if function else 0)


@functools.cache
def _sources(package: str) -> list[Path]:
    return sorted(Path(sys.modules[package].__path__[0]).rglob("*.py"))


@functools.cache
def _source_digest(package: str) -> str:
    """A version would not do, since a checkout changes under it."""
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, _sources(package)))).hexdigest()
