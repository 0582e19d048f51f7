"""InferenceSession."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from glinfer._executor.host import on_host
from glinfer._executor.runner import Context, Runner
from glinfer._frontend.files import ModelSource, read_model
from glinfer._frontend.graph import imports_of, read_graph
from glinfer._registry import installed
from glinfer.backend import DeviceInfo, DeviceTensor


class InferenceSession:
    """A model, opened on a device."""

    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        host_fallback: bool = True,
        *,
        device: int | str | None = None,
        precision: str = "float32",
        **options: Any,
    ) -> None:
        proto, folder = read_model(model)
        self._graph = read_graph(proto.graph, imports_of(proto, folder))
        registry = installed()
        options |= {"device": device, "precision": precision}
        self._context = Context(registry, registry.backends[backend].open(options), options, host_fallback)
        self._runners: dict[tuple[str, ...], Runner] = {}
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, self._context.device.close)

    @property
    def device(self) -> DeviceInfo:
        """The backend and the device in use."""
        return self._context.device.info

    @property
    def host_nodes(self) -> dict[str, str]:
        """The nodes that have run on the host so far, each with the reason."""
        return dict(self._context.host_nodes)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, keep_on_device: Collection[str] = ()
    ) -> list[Any]:
        """Run the model. The outputs named in `keep_on_device` may come back as DeviceTensors, to be fed again."""
        names = tuple(output_names or self._graph.outputs)
        feeds = {
            k: v if v is None or isinstance(v, DeviceTensor | list | dict) else np.asarray(v)
            for k, v in input_feed.items()
        }

        def work() -> list[Any]:
            with self._lock:
                if names not in self._runners:
                    self._runners[names] = Runner(self._graph.select(names, ()), self._context)
                results = self._runners[names].run(feeds, frozenset(names) - frozenset(keep_on_device))
            return [x if name in keep_on_device else on_host(x) for name, x in zip(names, results, strict=True)]

        return self._context.device.call(work)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
