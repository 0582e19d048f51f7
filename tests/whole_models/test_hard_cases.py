"""Each of the hard cases, on every backend."""

import pytest

import glinfer
from support.hard_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_hard_case(backend, name):
    case = CASES[name]
    with glinfer.InferenceSession(case.model, backend=backend, host_fallback=False) as session:
        for feeds in case.runs:
            try:
                (got,) = session.run(None, feeds)
            except glinfer.GlinferError:
                if case.may_refuse and backend == "webgl1":
                    return
                raise
            case.check(feeds, got)
