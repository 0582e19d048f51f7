"""Runs a decoder: feeds its mask and positions, and keeps its key-value cache on the device."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

import glinfer
from glinfer import dtypes
from glinfer.dtypes import Array, DType
from glinfer.errors import ModelError, UnsupportedError
from glinfer_text._config import Config
from glinfer_text._files import ModelFiles
from glinfer_text._last_position import keep_last_position

_log = logging.getLogger("glinfer.text")
#: The most tokens in one run. It bounds the memory of a long prompt, and how long Ctrl-C waits.
CHUNK = 512
#: What a past's name starts with, and its present's in its place.
_PREFIXES = ("past_key_values", "present"), ("past_key_values", "present_key_values"), ("past", "present")
_OTHER_INPUTS = "cache_position", "use_cache_branch", "num_logits_to_keep", "logits_to_keep"


@dataclass(frozen=True)
class _State:
    """One tensor of the cache. `axis` is the one that grows with the tokens. A recurrent state has none."""

    present: str
    empty: Array
    axis: int | None


class Decoder:
    def __init__(self, files: ModelFiles, config: Config, options: Mapping[str, Any]) -> None:
        self._logits = config.names["logits"]
        _log.info("opening %s", files.onnx.name)
        self.session = glinfer.InferenceSession(
            files.onnx, transform=lambda model: keep_last_position(model, self._logits), **options
        )
        try:
            self._read_interface(files.onnx.name, config)
        except BaseException:
            self.session.close()
            raise
        self._presents = [state.present for state in self._states.values()]
        # One value, so that Ctrl-C cannot part the tokens from their cache.
        self._cached: tuple[list[int], dict[str, Any]] = [], self._empty_cache()

    def _read_interface(self, model: str, config: Config) -> None:
        inputs = {value.name: value for value in self.session.get_inputs()}
        outputs = {value.name for value in self.session.get_outputs()}
        names = {**config.names, **{name: name for name in _OTHER_INPUTS}}
        for kind, name, known in (("input", names["input_ids"], inputs), ("output", self._logits, outputs)):
            if name not in known:
                raise ModelError(f"{model} is not a text decoder: it has no {kind} {name}")
        self._inputs = {role: inputs[name] for role, name in names.items() if name in inputs}
        self._dtypes = {role: _dtype(value.type) for role, value in self._inputs.items()}
        others = {name: _present_of(name, outputs, config) for name in inputs if name not in names.values()}
        if unknown := [name for name, present in others.items() if present is None]:
            raise ModelError(f"{model} is not a decoder of text alone: it also takes {', '.join(unknown[:4])}")
        if not others:
            raise ModelError(
                f"{model} is not a decoder with a key-value cache: it has no inputs past_key_values. With Optimum, "
                "export it with --task text-generation-with-past"
            )
        self._states = {name: _state(inputs[name], str(present), config) for name, present in others.items()}
        length = self._inputs["input_ids"].shape[-1:]
        if length and isinstance(length[0], int) and length != [1]:
            raise UnsupportedError(f"{model} takes exactly {length[0]} tokens: export it with a free length")
        self._chunk = 1 if length == [1] else CHUNK

    def _empty_cache(self) -> dict[str, Any]:
        return {name: state.empty for name, state in self._states.items()}

    def rewind(self, tokens: Sequence[int]) -> int:
        """Keep as much of the cache as serves these tokens, short of their last. Gives how many it then holds."""
        old, cache = self._cached
        most = min(len(old), len(tokens) - 1)
        kept = next((n for n in range(most) if old[n] != tokens[n]), most)
        if kept == len(old):
            return kept
        # A recurrent state cannot be cut, nor can a cache that has dropped the tokens behind its window.
        axes = {name: state.axis for name, state in self._states.items() if state.axis is not None}
        if kept and sum(cache[name].shape[axis] == len(old) for name, axis in axes.items()) == len(cache):
            self._cached = old[:kept], {name: np.take(cache[name], range(kept), axis) for name, axis in axes.items()}
            return kept
        self._cached = [], self._empty_cache()
        return 0

    def extend(self, tokens: Sequence[int]) -> Array:
        """Add tokens to the cache, and give the logits of the one after them."""
        while True:
            old, cache = self._cached
            # The branch of a merged decoder that reads the cache was traced with one token, and may lack a causal mask.
            size = 1 if old and "use_cache_branch" in self._inputs else self._chunk
            chunk, tokens = list(tokens[:size]), tokens[size:]
            feeds = self._feeds(chunk, len(old)) | cache
            logits, *presents = self.session.run([self._logits, *self._presents], feeds, keep_on_device=self._presents)
            self._cached = old + chunk, dict(zip(self._states, presents, strict=True))
            if not tokens:
                return np.asarray(logits.reshape(-1, logits.shape[-1])[-1], np.float32)

    def _feeds(self, tokens: Sequence[int], past: int) -> dict[str, Array]:
        feeds, total = {}, past + len(tokens)
        for role, value in self._inputs.items():
            dtype = self._dtypes[role]
            match role:
                case "input_ids":
                    feeds[value.name] = np.array([tokens], dtype)
                case "attention_mask":
                    feeds[value.name] = np.ones((1, total), dtype)
                case "position_ids":
                    feeds[value.name] = np.arange(past, total, dtype=dtype)[None]
                case "cache_position":
                    feeds[value.name] = np.arange(past, total, dtype=dtype)
                case "use_cache_branch":
                    feeds[value.name] = np.full([1] * len(value.shape), past > 0, dtype)
                case _:
                    feeds[value.name] = np.ones([1] * len(value.shape), dtype)
        return feeds

    def close(self) -> None:
        self._cached = [], self._empty_cache()
        self.session.close()


def _present_of(past: str, outputs: set[str], config: Config) -> str | None:
    guesses = [new + past.removeprefix(old) for old, new in _PREFIXES if past.startswith(old)]
    return next((name for name in [config.presents.get(past), *guesses] if name in outputs), None)


def _state(past: Any, present: str, config: Config) -> _State:
    shape = [1, *past.shape[1:]]
    if len(shape) == 4 and not isinstance(shape[2], int):  # batch, head, position, feature
        for axis, size in ((1, config.kv_heads), (3, config.head_size)):
            shape[axis] = shape[axis] if isinstance(shape[axis], int) else size
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if len(free) > 1 or len(shape) < 2:
        raise ModelError(f"neither the graph nor config.json gives the sizes of {past.name}: {past.shape}")
    if not free and past.name.endswith(("key", "value")):
        raise UnsupportedError(f"{past.name} has the fixed shape {past.shape}: export a cache that grows")
    empty = np.zeros([size if isinstance(size, int) else 0 for size in shape], _dtype(past.type))
    return _State(present, empty, free[0] if free else None)


def _dtype(type_name: str) -> DType:
    element = type_name.removeprefix("tensor(").removesuffix(")").upper()
    if element not in TensorProto.DataType.keys():  # noqa: SIM118
        raise ModelError(f"the model is not a text decoder: it has an input of the type {type_name}")
    return dtypes.from_onnx(TensorProto.DataType.Value(element))
