"""Shaders give NumPy's results, on the numbers for which their built-in functions do not."""

import pytest

import glinfer
from support.exact_math import EVERYWHERE, WIDE, table


def run(backend, name):
    with glinfer.InferenceSession(table(name).model(), backend=backend, host_fallback=False) as session:
        return session.run(None, table(name).feeds)


@pytest.mark.parametrize("name", EVERYWHERE)
def test_results_are_numpys(backend, name):
    table(name).check(run(backend, name))


@pytest.mark.parametrize("name", WIDE)
def test_wide_integers_are_exact_or_refused(backend, name):
    if backend == "webgl1" and name != "int8":
        with pytest.raises(glinfer.GlinferError):
            run(backend, name)
    else:
        table(name).check(run(backend, name))
