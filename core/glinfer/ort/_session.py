"""onnxruntime's InferenceSession, over glinfer's."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import glinfer
from glinfer._frontend.files import ModelSource
from glinfer._session.interface import ModelMetadata, NodeArg
from glinfer.errors import GlinferError, InputError
from glinfer.ort._module import CPU_PROVIDER, PROVIDER, seeds
from glinfer.ort._options import RunOptions, SessionOptions
from glinfer.ort._values import IOBinding, OrtValue, unwrapped

_Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
_ProviderOptions = Sequence[Mapping[str, Any]] | None


class InferenceSession:
    """Runs on the backend that GLINFER_BACKEND names, or on the best one, whichever providers are asked for.

    The options of the provider "GlinferExecutionProvider" are the keywords of `glinfer.InferenceSession`.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: _ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        # Clients read these private attributes of onnxruntime's session, so they keep its names.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if self._model_path is not None else path_or_bytes
        self._sess_options = sess_options or SessionOptions()
        self._providers = [PROVIDER, CPU_PROVIDER]
        self._open(_own_options(providers, provider_options))

    def _open(self, options: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {
            "backend": os.environ.get("GLINFER_BACKEND") or "auto",
            "host_fallback": self._sess_options._entries.get("session.disable_cpu_ep_fallback") != "1",
        }
        source = self._model_bytes if self._model_bytes is not None else str(self._model_path)
        #: The `glinfer.InferenceSession` underneath.
        self.glinfer_session = glinfer.InferenceSession(source, **defaults | options)
        self.glinfer_session._seed_from(seeds())
        self._provider_options = {PROVIDER: options, CPU_PROVIDER: {}}
        self._inputs_meta, self._outputs_meta = self.get_inputs(), self.get_outputs()
        self._model_meta = self.get_modelmeta()

    def get_inputs(self) -> list[NodeArg]:
        return self.glinfer_session.get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        return self.glinfer_session.get_outputs()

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

    def set_providers(self, providers: _Providers = None, provider_options: _ProviderOptions = None) -> None:
        options = _own_options(providers, provider_options)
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

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: RunOptions | None, **placement: Any
    ) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise GlinferError("the run was stopped, since its RunOptions.terminate is set")
        if isinstance(feed, Mapping):
            feed = {name: unwrapped(value) for name, value in feed.items()}
        return self.glinfer_session.run(names, feed, **placement)


def _own_options(providers: _Providers, provider_options: _ProviderOptions) -> dict[str, Any]:
    for position, provider in enumerate(providers or ()):
        if provider == PROVIDER and provider_options:
            return dict(provider_options[position])
        if not isinstance(provider, str) and provider[0] == PROVIDER:
            return dict(provider[1])
    return {}
