"""Chooses the next token from the logits. The filters are those of transformers, in its order."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.dtypes import Array
from glinfer.errors import InputError, ModelError

#: Each setting's type, its least and greatest values, and those in words.
_RANGES: dict[str, tuple[type, float, float, str]] = {
    "max_tokens": (numbers.Integral, 1, math.inf, "a whole number from 1"),
    "temperature": (numbers.Real, 0, 1e30, "a number from 0"),
    "top_k": (numbers.Integral, 0, math.inf, "a whole number from 0"),
    "top_p": (numbers.Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": (numbers.Real, 1e-30, 1e30, "a number above 0"),
    "seed": (numbers.Integral, 0, math.inf, "a whole number from 0"),
}
_TRANSFORMERS_TOP_K = 50


def checked(**settings: Any) -> dict[str, Any]:
    """The settings that are not None. Raises if one is out of its range."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        kind, low, high, wanted = _RANGES[name]
        if not (isinstance(value, kind) and low <= given[name] <= high):
            raise InputError(f"{name} must be {wanted}, not {value!r}")
    return given


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @staticmethod
    def of(generation: Mapping[str, Any], given: Mapping[str, Any]) -> Sampling:
        """The caller's settings, over those in the model's files."""
        own = {"max_tokens": generation.get("max_new_tokens")}
        if given.get("temperature") != 0:
            own["repetition_penalty"] = generation.get("repetition_penalty")
        if generation.get("do_sample"):
            own |= {name: generation.get(name) for name in ("temperature", "top_p")}
            own["top_k"] = 0 if (top_k := generation.get("top_k", _TRANSFORMERS_TOP_K)) == -1 else top_k
        elif not given.keys() & {"top_k", "top_p"}:
            own["temperature"] = 0
        try:
            defaults = checked(**{name: value for name, value in own.items() if name not in given})
        except InputError as error:
            raise ModelError(f"in the model's settings for generation, {error}") from error
        return Sampling(**defaults, **given)

    def choose(self, logits: Array, seen: Sequence[int], random: np.random.Generator) -> int:
        """The next token after those `seen`."""
        if self.repetition_penalty != 1:
            logits, repeated = logits.astype(np.float64), np.asarray(seen)
            repeated = repeated[repeated < len(logits)]
            scores = logits[repeated]
            logits[repeated] = np.where(scores < 0, scores * self.repetition_penalty, scores / self.repetition_penalty)
        best = int(logits.argmax())  # which is a NaN, if there is any
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model's logits have {logits[best]}: if it is in float16, try a file in float32")
        if self.temperature == 0 or self.top_k == 1:
            return best
        is_limited = 0 < self.top_k < len(logits)
        least = np.partition(logits, -self.top_k)[-self.top_k] if is_limited else -np.inf
        tokens = np.flatnonzero(logits >= least)
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            total = weights.sum()
            # The tokens below this weight add up to less than is cut off, so they need no sorting.
            order = np.flatnonzero(weights >= min((1 - self.top_p) * total / len(weights), 1))
            order = order[np.argsort(-weights[order], kind="stable")]
            order = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        cumulative = np.cumsum(weights)
        return int(tokens[np.searchsorted(cumulative[:-1], random.random() * cumulative[-1], side="right")])
