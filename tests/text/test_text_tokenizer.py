"""Streamed text equals the text of all the tokens. CI runs this on Optimum's version of tokenizers too."""

import numpy as np

from glinfer_text._files import find_files
from glinfer_text._tokenizer import Detokenizer, Tokenizer
from support.decoders import SPECIAL, VOCABULARY, decode, encode, write_json


def streamed(tokenizer, tokens, before=()):
    stream = Detokenizer(tokenizer, before)
    return [*map(stream.step, tokens), stream.rest()]


def test_bytes_wait_for_their_character(folder):
    tokenizer = Tokenizer(find_files(folder, None))
    assert tokenizer.encode("<s>un café", add_special_tokens=False) == encode("<s>un café")
    assert streamed(tokenizer, [*encode("é<s>ab"), len(VOCABULARY)]) == ["", "é", "", "ab", "", ""]
    for tokens in np.random.default_rng(0).integers(len(VOCABULARY) - 5, len(VOCABULARY), (50, 9)).tolist():
        assert "".join(streamed(tokenizer, tokens)) == decode(tokens)


def test_only_the_first_word_loses_its_space(folder):
    pieces = [*SPECIAL, "▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": [["▁", "a"]]}
    settings = {"version": "1.0", "added_tokens": [], "model": model}
    write_json(folder / "tokenizer.json", settings | {"decoder": {"type": "Sequence", "decoders": decoders}})
    tokenizer, tokens = Tokenizer(find_files(folder, None)), [7, 7, 5, 5, 8, 9, 8, 9, 7]
    assert "".join(streamed(tokenizer, tokens)) == "a a  éé a"
    assert "".join(streamed(tokenizer, tokens, before=[9, 6])) == " a a  éé a"
