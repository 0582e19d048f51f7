"""How many dispatches the four architectures take. At batch 1 each costs about as much as its arithmetic."""

from collections import Counter
from unittest import mock

import pytest

import glinfer
from support import architectures

#: A map here only adds up the parts of a split-K GEMM, or reads token ids and masks.
EXPECTED = {
    "resnet50": {"gemm": 53, "reduce": 3, "map": 11},
    "mobilenet_v2": {"gemm": 35, "reduce": 19},
    "minilm_l6": {"gemm": 24, "attention": 6, "norm": 13, "map": 3},
    "vit_b16": {"gemm": 49, "attention": 12, "norm": 25, "reduce": 1, "map": 12},
}


@pytest.mark.parametrize("backend", ["gl"], indirect=True)
@pytest.mark.parametrize("name", EXPECTED)
def test_dispatches(backend, name):
    model, feeds = getattr(architectures, name)()
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False, limits={"cores": 132}) as session:
        load = mock.Mock(side_effect=glinfer.GlinferError("planned"))
        with mock.patch.object(session._context.device, "compile", load), pytest.raises(glinfer.GlinferError):
            session.run(None, feeds)
    assert Counter(step.kernel.name for step in load.call_args.args[0].steps) == EXPECTED[name]
