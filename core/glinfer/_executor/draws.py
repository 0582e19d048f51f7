"""The counters from which random operators draw. They are one more input of a model that has such operators."""

import random
from collections.abc import Iterable

import numpy as np

from glinfer.dtypes import Array

#: The input's name.
COUNTERS = "\0counters"
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
#: Planning reads the values of any shorter vector of integers, and would then plan again for each run.
_LENGTH = 17


class Draws:
    """The input holds two words of entropy, the number of the session's run, and that of the graph's within it."""

    def __init__(self, seeds: random.Random | None = None) -> None:
        self._entropy = (seeds or random.SystemRandom()).getrandbits
        self._words = [self._entropy(32), self._entropy(32), 0, 0]
        self._is_seeded = seeds is not None

    def next_run(self) -> None:
        self._words[2] = (self._words[2] + 1) % 2**32
        if not self._is_seeded:  # or the copies of a session in forked processes would draw alike
            self._words[:2] = self._entropy(32), self._entropy(32)

    def begin_again(self) -> None:
        self._words[3] = 0

    def take(self) -> Array:
        self._words[3] += 1
        return counters(*self._words)


def counters(*words: int) -> Array:
    return np.array([*words, *[0] * (_LENGTH - len(words))], np.uint32)


def may_draw(operators: Iterable[str]) -> bool:
    return any(name.startswith(_RANDOM) for name in operators)
