"""The plan cache: keeps a session's stages on disk, so that a later process need not plan. It may miss, never fail."""

from __future__ import annotations

import functools
import hashlib
import logging
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from glinfer._executor import stored_constants
from glinfer._executor.stage import Stage
from glinfer._frontend.graph import Graph, Node
from glinfer._frontend.model import Model
from glinfer._frontend.schemas import local_function
from glinfer._registry import Plugin, Registry
from glinfer.backend import Device, DiskCache, ProgramDevice
from glinfer.ir import Constant
from glinfer.program import from_json, to_json

_log = logging.getLogger("glinfer")
#: With more weights than this for each node, hashing them takes longer than planning.
_MAX_BYTES_PER_NODE = 1 << 24
#: How many stages, for different branches or sizes, are kept under one key.
_SLOTS = 8


class PlanCache:
    """A stage's cache key covers all that it was made from: the model and its weights, the code and the settings."""

    def __init__(self, model: Model, graph: Graph, registry: Registry, device: Device, settings: object) -> None:
        self._model, self._graph = model, graph
        self._registry, self._device, self._settings = registry, device, settings
        self._packages = "glinfer", type(device).__module__.partition(".")[0]
        #: How many of the session's stages are on disk, and why the last one that is not could not be written.
        self.in_use, self.failure = 0, ""
        self._code = tuple(map(_first_source_digest, self._packages))

    def obstacle(self) -> str | None:
        """Why no plan of this session can be stored, if there is such a reason."""
        if not isinstance(self._device, ProgramDevice) or self._device.cache_key() is None:
            return f"the backend {self._device.info.backend} keeps no plans"
        return self._obstacle

    def read(self, place: object, *, narrow_too: bool) -> Iterator[Stage]:
        """The stages that were written at a place, which is anything whose `repr` is the same in every process."""
        try:
            for is_narrow in (False, True)[: 1 + narrow_too] if (key := self._key(place)) else ():
                slots = (self._files.read(f"{key} {is_narrow} {slot}") for slot in range(_SLOTS))
                for data in filter(None, slots):
                    constants, _, text = zlib.decompress(data).partition(b"\n")
                    yield from_json(text, stored_constants.restore(from_json(constants), self._initializers))
        except Exception as error:
            _log.debug("could not read a plan: %r", error)

    def write(self, place: object, stage: Stage) -> None:
        """Store a stage beside the others of its place. If they are too many, it replaces one."""
        try:
            if (key := self._key(place)) and self._code_is_unchanged():
                text, blobs = to_json(stage)
                constants, _ = to_json(stored_constants.describe(blobs, self._initializers))
                data = zlib.compress(f"{constants}\n{text}".encode(), 1)
                slots = [f"{key} {stage.is_narrow} {slot}" for slot in range(_SLOTS)]
                free = next(
                    (slot for slot in slots if self._files.read(slot) is None), slots[zlib.crc32(data) % _SLOTS]
                )
                if not self._files.write({free: data}):
                    raise OSError(f"cannot write into {self._files.folder}: set GLINFER_CACHE_DIR")
                self.in_use += 1
        except Exception as error:
            self.failure = str(error)
            _log.debug("could not keep a plan: %r", error)

    def _key(self, place: object) -> str | None:
        target = self._device.cache_key() if isinstance(self._device, ProgramDevice) else None
        if target is None or self._obstacle:
            return None
        # The weights are hashed each time, since planning may have located more of them.
        return f"{self._origin}\n{target}\n{self._model.storage.digest()}\n{place!r}"

    @functools.cached_property
    def _files(self) -> DiskCache:
        return DiskCache(self._device.info, "plans")

    @functools.cached_property
    def _obstacle(self) -> str | None:
        if not all(self._code):
            return "glinfer is installed without its source, from which the cache's key is made"
        nbytes = sum(size for _, _, size in self._model.storage.pieces)
        if nbytes > _MAX_BYTES_PER_NODE * sum(map(extent_of, self._graph.nodes)):
            return "the model is planned faster than its weights are hashed"
        shaping = (x.name for x in self._registry.plugins if not x.is_ours and self._may_shape_plans(x))
        return next((f"the plugin {name} takes part in planning" for name in shaping), None)

    def _code_is_unchanged(self) -> bool:
        """Whether the files are as they were at import. After an upgrade, a live process runs a mix of versions."""
        return self._code == tuple(map(_source_digest, self._packages))

    def _may_shape_plans(self, plugin: Plugin) -> bool:
        """Whether another project's plugin takes part in planning. No key could cover all that its code depends on."""
        used = {use.domain for use in self._model.operators} | {""}  # the bodies of functions use ONNX's own
        # The kernels of the device's own package are covered by the hash of its source.
        owns_device = any(backend.name == self._device.info.backend for backend in plugin.adds("glinfer_backends"))
        return (
            any(operator.domain in used for operator in plugin.adds("glinfer_ops"))
            or any(self._device.takes(kernel) and not owns_device for kernel in plugin.adds("glinfer_kernels"))
            or bool(plugin.adds("glinfer_passes"))
        )

    @functools.cached_property
    def _initializers(self) -> list[Constant]:
        return list(_constants_in(self._graph))

    @functools.cached_property
    def _origin(self) -> str:
        structure = hashlib.sha256(self._model.proto.SerializeToString(deterministic=True)).hexdigest()
        plugins = [plugin.name for plugin in self._registry.plugins if plugin.is_ours]
        return repr((structure, plugins, sys.version, np.__version__, onnx.__version__, self._code, self._settings))


def _constants_in(graph: Graph) -> Iterator[Constant]:
    yield from graph.constants.values()
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _constants_in(subgraph)


def extent_of(node: Node) -> int:
    """About how many nodes a node stands for, with those of its subgraphs or its function."""
    inner = [x for graph in node.subgraphs for x in graph.nodes]
    function = local_function(node)
    return 1 + sum(map(extent_of, inner)) + (len(function.node) if function else 0)


def _source_digest(package: str) -> str | None:
    """Hash of a package's source, or None if it has none. A version number would miss edits in a checkout."""
    paths = sorted(
        path for folder in getattr(sys.modules[package], "__path__", ()) for path in Path(folder).rglob("*.py")
    )
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest() if paths else None


_first_source_digest = functools.cache(_source_digest)
_first_source_digest("glinfer")  # now, while the files are those that were imported
