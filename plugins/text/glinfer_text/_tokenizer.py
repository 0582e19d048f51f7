"""Text to tokens and back, on any version of the tokenizers library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tokenizers

from glinfer.errors import InputError, ModelError
from glinfer_text._files import ModelFiles

_INCOMPLETE = "\ufffd"
#: A decoder treats the start of a text apart, so this many tokens of what came before are decoded too.
_CONTEXT = 8


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        if (text := files.text("tokenizer.json")) is None:
            raise ModelError(f"{files.name} has no tokenizer: copy tokenizer.json there from the original model")
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            if hasattr(loaded, "compile"):  # from version 1
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        except Exception as error:  # the library raises bare Exceptions
            raise ModelError(f"cannot read the tokenizer {files.companions['tokenizer.json']}: {error}") from error
        self._tokenizer = loaded
        given = files.json("special_tokens_map.json") | {
            name: token for name, token in files.json("tokenizer_config.json").items() if token is not None
        }
        contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in given.items()}
        #: The text of bos_token, eos_token and the like.
        self.special = {name: text for name, text in contents.items() if name.endswith("_token") and type(text) is str}

    @property
    def stop_tokens(self) -> set[int]:
        token = self._tokenizer.token_to_id(self.special["eos_token"]) if "eos_token" in self.special else None
        return set() if token is None else {token}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError("the text has bytes that are not in its encoding: send it as UTF-8") from error
        try:
            return list(map(int, self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids))
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the text: {error}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        # A model's logits may be padded past its tokenizer's vocabulary.
        known = [token for token in tokens if self._tokenizer.id_to_token(token) is not None]
        return str(self._tokenizer.decode(known, skip_special_tokens=True))


class Detokenizer:
    """Gives the text of tokens as they come. The bytes of a character wait until it is whole."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode, self._told = tokenizer.decode, list(before[-_CONTEXT:])
        self._waiting: list[int] = []
        while self._told and self._decode(self._told).startswith(_INCOMPLETE):
            del self._told[0]

    def step(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._told, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """The text that is still waiting."""
        told, whole = self._decode(self._told), self._decode(self._told + self._waiting)
        return whole[len(told) :] if whole.startswith(told) else self._decode(self._waiting)
