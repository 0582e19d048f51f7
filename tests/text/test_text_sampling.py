"""The distribution of sampled tokens, and where the settings come from."""

import numpy as np
import pytest

from glinfer.errors import InputError, ModelError
from glinfer_text._sampling import Sampling, checked

LOGITS = np.float32([*np.log([0.1, 0.4, 0.2, 0.3]), -np.inf])


class Evenly:
    """Stands in for a generator, so that frequencies are exact."""

    def __init__(self, count):
        self.random = iter((np.arange(count) + 0.5) / count).__next__


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"repetition_penalty": 2}, [1, 1.6, 2, 3]),
    ],
    ids=str,
)
def test_frequencies(settings, weights):
    random = Evenly(200)
    tokens = [Sampling(**settings).choose(LOGITS, [1, 1, 7], random) for _ in range(200)]
    np.testing.assert_allclose(
        np.bincount(tokens, minlength=5) / 200, np.divide([*weights, 0], sum(weights)), atol=0.005
    )


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [np.inf, 0], [-np.inf] * 2])
def test_logits_that_are_not_finite_give_no_token(logits):
    with pytest.raises(ModelError, match="logits"):
        Sampling(temperature=0).choose(np.float32(logits), [], None)


@pytest.mark.parametrize(
    ("files", "given", "wanted"),
    [
        ({}, {}, Sampling(temperature=0)),
        ({"temperature": 0.6, "top_k": 1}, {"top_p": 0.9}, Sampling(top_p=0.9)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.8}, {"top_p": 0.9}, Sampling(None, 0.6, 50, 0.9)),
        ({"repetition_penalty": 1.1, "max_new_tokens": 7}, {}, Sampling(7, 0, repetition_penalty=1.1)),
        ({"repetition_penalty": 1.1}, {"temperature": 0}, Sampling(temperature=0)),
    ],
)
def test_the_callers_settings_come_before_the_models(files, given, wanted):
    assert Sampling.of(files, given) == wanted


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 0}, {"temperature": np.nan}, {"top_k": 1.5}, {"top_p": "1"}, {"seed": -1}], ids=str
)
def test_a_setting_out_of_range_is_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        checked(**settings)
