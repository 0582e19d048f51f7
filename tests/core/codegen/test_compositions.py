"""Functions inside each other, against the `numpy` backend. A shader compiler may break what is right alone.

GLINFER_TEST_SEEDS=1000:3000 runs other seeds.
"""

import random

import numpy as np
import pytest

import glinfer
from support.differential import CHOSEN, SEEDS
from support.models import make_model

EDGES = np.float32([0, 1, -1, 0.3, -2.6, 7.25, -10, np.inf, -np.inf, np.nan, 1e-3, 30.1])
FEEDS = {"a": np.repeat(EDGES, 12), "b": np.tile(EDGES, 12) * np.float32(1.37), "c": np.arange(144) % 5 < 2}
CONSTANTS = {"lowest": np.float32(-np.inf), "zero": np.float32(0), "some": np.float32(2.5)}
#: Each computes # from the operands {0} and {1}.
FORMS = [
    *(
        f"# = {name}({{0}})"
        for name in (
            "Abs", "Asinh", "Atan", "Ceil", "Elu", "Erf", "Exp", "Expm1", "Floor", "HardSwish", "Log", "Log1p", "Neg",
            "Relu", "Round", "Sigmoid", "Sign", "Sinh", "Softplus", "Softsign", "Sqrt", "Tanh",
        )
    ),
    *(f"# = {name}({{0}}, {{1}})" for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
    *["# = Where(c, {0}, {1})"] * 4,
    "#c = Less({0}, {1}) # = Where(#c, {0}, b)",
    "#h = Cast<to=10>({0}) # = Cast<to=1>(#h)",
    "#h = Cast<to=16>({0}) # = Cast<to=1>(#h)",
]  # fmt: skip


def random_body(seed):
    rng, lines = random.Random(seed), []

    def value(depth):
        if not depth:
            return rng.choice([*"aaabbb", *CONSTANTS])
        line = rng.choice(FORMS).format(value(depth - 1), value(rng.randrange(depth)))
        lines.append(line.replace("#", f"v{len(lines)}"))
        return f"v{len(lines) - 1}"

    last = value(3)
    return f"{' '.join(lines)} y = Identity({last})"


def compare(backend, body):
    model, results = make_model(body, FEEDS, CONSTANTS, opset=29), []
    for name in (backend, "numpy"):
        with glinfer.InferenceSession(model, backend=name, host_fallback=False) as session:
            results += session.run(None, FEEDS)
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-5, err_msg=body)


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(a) y = Atan(s)",
        "s = HardSwish(a) y = Erf(s)",
        "s = Where(c, a, lowest) y = Cast<to=10>(s)",
        "s = Log1p(b) d = Sub(a, s) y = Cast<to=10>(d)",
    ],
)
def test_what_llvm_once_miscompiled(backend, body):
    compare(backend, body)


@pytest.mark.parametrize("seed", SEEDS if CHOSEN else range(12))
def test_random_composition(backend, seed):
    compare(backend, random_body(seed))
