"""What a model's own files say about its shape, its stop tokens and its sampling."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from glinfer_text._files import ModelFiles, section

#: transformers writes 1e30 for a tokenizer that has no limit.
_NO_LIMIT = 10**9
_NAMES = "input_ids", "attention_mask", "position_ids", "logits"


@dataclass(frozen=True)
class Config:
    context_length: int | None
    stop_tokens: frozenset[int]
    #: The settings of generation, under transformers' names.
    generation: dict[str, Any]
    kv_heads: int | None
    head_size: int | None
    #: The graph's name for each of input_ids, attention_mask, position_ids and logits.
    names: dict[str, str]
    #: The output that gives the next value of an input, where the files say so.
    presents: dict[str, str]


def read_config(files: ModelFiles) -> Config:
    """onnxruntime-genai's file comes first, then those of transformers."""
    genai, generation, whole = map(files.json, ("genai_config.json", "generation_config.json", "config.json"))
    model, decoder = section(genai, "model"), section(genai, "model", "decoder")
    config = whole | section(whole, "text_config")
    inputs, outputs = section(decoder, "inputs"), section(decoder, "outputs")
    stops = [settings.get("eos_token_id") for settings in (model, generation, config)]
    lengths = [config.get(key) for key in ("max_position_embeddings", "n_positions", "max_seq_len")]
    lengths = [model.get("context_length"), *lengths, files.json("tokenizer_config.json").get("model_max_length")]
    heads = _first([config.get("num_attention_heads"), config.get("n_head")])
    width = _first([config.get("hidden_size"), config.get("n_embd")])
    patterns = [(inputs.get(f"past_{part}_names"), outputs.get(f"present_{part}_names")) for part in ("key", "value")]
    return Config(
        context_length=_first(lengths),
        stop_tokens=frozenset(n for ids in stops for n in (ids if isinstance(ids, list) else [ids]) if type(n) is int),
        generation={key: value for key, value in (generation | section(genai, "search")).items() if value is not None},
        kv_heads=_first([decoder.get("num_key_value_heads"), config.get("num_key_value_heads"), heads]),
        head_size=_first([decoder.get("head_size"), config.get("head_dim"), width and heads and width // heads]),
        names={role: str((inputs | outputs).get(role, role)) for role in _NAMES},
        presents={
            past.replace("%d", str(layer)): present.replace("%d", str(layer))
            for past, present in patterns
            if isinstance(past, str) and isinstance(present, str)
            for layer in range(_first([decoder.get("num_hidden_layers")]) or 0)
        },
    )


def _first(sizes: Iterable[Any]) -> int | None:
    return next((size for size in sizes if type(size) is int and 0 < size < _NO_LIMIT), None)
