"""onnxruntime's InferenceSession, over glinfer's."""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

import glinfer
from glinfer._frontend.files import ModelSource
from glinfer._frontend.standalone import read_standalone
from glinfer._session.feeds import listed
from glinfer._session.interface import ModelMetadata, NodeArg
from glinfer.errors import GlinferError, InputError
from glinfer.ort._devices import default_backend
from glinfer.ort._interface import FreeDimensions, inferred_outputs
from glinfer.ort._module import CPU_PROVIDER, PROVIDER, seeds
from glinfer.ort._options import RunOptions, SessionOptions
from glinfer.ort._providers import ProviderOptions, Providers, own_options
from glinfer.ort._saving import save
from glinfer.ort._values import IOBinding, OrtValue, unwrapped


class _MissingInputError(InputError, ValueError):
    """A feed lacks an input, for which onnxruntime raises a ValueError."""


class InferenceSession:
    """Runs on the backend that GLINFER_BACKEND names, or on the best one, whichever providers are asked for.

    The options of the provider "GlinferExecutionProvider" are the keywords of `glinfer.InferenceSession`.
    """

    _overrides = FreeDimensions()  # for one that an older version pickled

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        # Clients read these private attributes of onnxruntime's session, so they keep its names.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if self._model_path is not None else path_or_bytes
        self._sess_options = sess_options or SessionOptions()
        self._providers = [PROVIDER, CPU_PROVIDER]
        self._overrides = copy.deepcopy(self._sess_options._free_dimensions)
        self._open(own_options(providers or self._sess_options._providers, provider_options))
        if path := self._sess_options.optimized_model_filepath:
            save(self._whole_model, Path(path), self._sess_options._entries)

    @property
    def _source(self) -> ModelSource:
        return self._model_bytes if self._model_bytes is not None else str(self._model_path)

    def _open(self, options: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {
            "backend": default_backend(),
            "host_fallback": self._sess_options._entries.get("session.disable_cpu_ep_fallback") != "1",
        }
        weights = self._sess_options._weights
        source = read_standalone(self._source, weights) if weights else self._source
        #: The `glinfer.InferenceSession` underneath.
        self.glinfer_session = glinfer.InferenceSession(source, **defaults | options)
        self.glinfer_session._seed_from(seeds())
        self._provider_options = {PROVIDER: options, CPU_PROVIDER: {}}
        self._inputs_meta, self._model_meta = self.get_inputs(), self.get_modelmeta()

    def _whole_model(self) -> ModelProto:
        """The model with all its weights, and with the inputs and the outputs that this session reports."""
        model = read_standalone(self._source, self._sess_options._weights)
        for value in model.graph.input:
            value.CopyFrom(self._overrides.applied(value))
        for value, inferred in zip(model.graph.output, self._inferred_outputs, strict=True):
            value.CopyFrom(inferred)
        return model

    @functools.cached_property
    def _inferred_outputs(self) -> list[ValueInfoProto]:
        return inferred_outputs(self.glinfer_session._proto, self._overrides)

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self.get_outputs()

    @functools.cached_property
    def _required(self) -> list[str]:
        return [x.name for x in self.glinfer_session.get_inputs() if not x.type.startswith("optional")]

    def get_inputs(self) -> list[NodeArg]:
        declared = {value.name: value for value in self.glinfer_session._proto.graph.input}
        return [NodeArg.of(self._overrides.applied(declared[x.name])) for x in self.glinfer_session.get_inputs()]

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self._inferred_outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self.glinfer_session.get_overridable_initializers()

    def get_modelmeta(self) -> ModelMetadata:
        return self.glinfer_session.get_modelmeta()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {provider: dict(options) for provider, options in self._provider_options.items()}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        options = own_options(providers, provider_options)
        if options and options != self._provider_options[PROVIDER]:
            self._open(options)

    def disable_fallback(self) -> None:
        """Without effect: a session that fails never moves to another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No file is written: `glinfer profile` does that."""
        return ""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, then call `callback(results, user_data, error)`. `error` is empty on success."""
        self._check_complete(input_feed)

        def work() -> None:
            try:
                results, message = self._run(output_names, input_feed, run_options), ""
            except GlinferError as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, name="glinfer run_async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        outputs = iobinding._outputs
        if not outputs:
            raise InputError("no output is bound")
        into = {name: unwrapped(bound) for name, bound in outputs.items() if isinstance(unwrapped(bound), np.ndarray)}
        kept = [name for name, bound in outputs.items() if name not in into and bound != "cpu"]
        results = self._run(list(outputs), iobinding._inputs, run_options, keep_on_device=kept, into=into)
        iobinding._results = []
        for bound, result in zip(outputs.values(), results, strict=True):
            value = OrtValue(None, bound) if isinstance(bound, str) else bound
            value._value = result
            iobinding._results.append(value)

    def _check_complete(self, feed: object) -> None:
        if isinstance(feed, Mapping) and (missing := [name for name in self._required if name not in feed]):
            has = f", and has only {listed(feed)}" if feed else ""
            raise _MissingInputError(f"the feed lacks the input {listed(missing)}{has}")

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: RunOptions | None, **placement: Any
    ) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise GlinferError("the run was stopped, since its RunOptions.terminate is set")
        self._check_complete(feed)
        if isinstance(feed, Mapping):
            feed = {name: unwrapped(value) for name, value in feed.items()}
        return self.glinfer_session.run(names, feed, **placement)
