"""Operators on text."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.dtypes import Array
from glinfer.errors import ModelError, UnsupportedError

OPERATORS = Table()

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


@OPERATORS.op("StringNormalizer", since=10, kind="host")
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """it works on strings"""
    if x.shape[:-1] not in ((), (1,)):
        raise ModelError(f"it takes [C] or [1, C], not {list(x.shape)}")
    if locale[:2] in ("tr", "az", "lt"):
        raise UnsupportedError(f"the locale {locale} has its own rules for case")
    compared = _CASES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(compared, stopwords))
    kept = [_CASES[case_change_action](word) for word in x.flat if compared(word) not in dropped]
    return np.array(kept or [""], dtypes.STRING).reshape(*x.shape[:-1], -1)


@OPERATORS.op("StringConcat", since=20, kind="host")
def string_concat(a: Array, b: Array) -> Array:
    """it works on strings"""
    return np.asarray(a + b, dtypes.STRING)


@OPERATORS.op("Equal", since=19, kind="host")
def equal(a: Array, b: Array) -> Array:
    """it works on strings"""
    return np.asarray(a == b)


@OPERATORS.op("RegexFullMatch", since=20, kind="host")
def regex_full_match(x: Array, *, pattern: str) -> Array:
    """it works on strings"""
    expression = _compiled(pattern)
    return np.array([expression.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern in RE2's syntax, where \\w, \\d and \\b know only ASCII."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise UnsupportedError(f"the pattern {pattern!r} has a POSIX class, which Python's re would misread")
    try:
        return re.compile(pattern, re.ASCII)
    except re.error as error:
        raise UnsupportedError(f"Python's re cannot read the pattern {pattern!r}: {error}") from error


@OPERATORS.op("StringSplit", since=20, kind="host")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """it works on strings"""
    rows: list[list[str]] = [text.split(delimiter or None, maxsplit) if text else [] for text in x.flat]
    return _padded(rows, "", x.shape), np.array(list(map(len, rows)), dtypes.INT64).reshape(x.shape)


def _padded(rows: Sequence[list[str]], filler: str, shape: tuple[int, ...]) -> Array:
    width = max(map(len, rows), default=0)
    return np.array([row + [filler] * (width - len(row)) for row in rows], dtypes.STRING).reshape(*shape, width)


@OPERATORS.op("Tokenizer", domain="com.microsoft", kind="host")
def tokenizer(
    x: Array, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Array:
    """it works on strings"""

    def tokens_of(text: str) -> list[str]:
        if tokenexp:
            return [match.group() for match in _compiled(tokenexp).finditer(text)]
        if list(separators) == [""]:
            return list(text)
        tokens = [text]
        for separator in map(_compiled, separators):
            tokens = [piece for token in tokens for piece in separator.split(token)[:: separator.groups + 1]]
        return tokens

    rows = [[token for token in tokens_of(text) if len(token) >= max(mincharnum, 1)] for text in x.flat]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, pad_value, x.shape)


@OPERATORS.op("TfIdfVectorizer", since=9, kind="host")
def tf_idf_vectorizer(
    x: Array,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
    info: NodeInfo,
) -> Array:
    """it looks n-grams up in a dictionary"""
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"there is no mode {mode!r}")
    if "columns" not in info.state:
        info.state["columns"] = dict(zip(_grams(pool_strings or pool_int64s, ngram_counts), ngram_indexes, strict=True))
    columns, rows = info.state["columns"], np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(ngram_indexes) + 1), dtypes.FLOAT32)
    for row, counted in zip(rows, counts, strict=True):
        for length in range(min_gram_length, max_gram_length + 1):
            for gap in range(1, min(max_skip_count, len(row)) + 2 if length > 1 else 2):
                for gram in zip(*(row[n * gap :] for n in range(length)), strict=False):
                    if gram in columns:
                        counted[columns[gram]] += 1
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        counts *= np.array(weights, dtypes.FLOAT32)
    return counts if x.ndim == 2 else counts[0]


def _grams(pool: Sequence[Any], starts: Sequence[int]) -> list[tuple[Any, ...]]:
    spans = enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1)
    return [tuple(pool[n : n + length]) for length, (start, end) in spans for n in range(start, end, length)]
