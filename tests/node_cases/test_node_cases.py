"""ONNX's node tests, by ONNX's own runner. Each must do just as recorded: a case that got better fails too."""

import os
import zlib
from collections import defaultdict

import onnx
import pytest

from node_cases import table
from node_cases.results import FAILURES, ONNX_RELEASE, RECORDED_AS, failure_of, read_results
from node_cases.running import DEVICE, FAILS, HOST, all_cases, operator_of, run_case
from support.environment import BACKENDS, require

RESULTS = read_results()
#: A backend runs one in so many cases, unless GLINFER_TEST_NODE_CASES is "all".
SAMPLE = defaultdict(lambda: 36, numpy=1, gl=6)
#: The least share of all cases that must pass without the host.
WITHOUT_THE_HOST = {"gl": 0.905, "wgpu": 0.905, "gl33": 0.75, "webgl2": 0.75, "webgl1": 0.6}


def is_chosen(name, backend):
    return os.environ.get("GLINFER_TEST_NODE_CASES") == "all" or zlib.crc32(name.encode()) % SAMPLE[backend] == 0


@pytest.mark.parametrize(("on", "name"), [(on, name) for on in BACKENDS for name in RESULTS if is_chosen(name, on)])
def test_case(on, name):
    require(on)
    if name not in all_cases():
        pytest.skip(f"onnx {onnx.__version__} no longer has this case")
    outcome, detail = run_case(name, on)
    on = RECORDED_AS.get(on, on)
    assert outcome == RESULTS[name][on], f"{detail}\nIf that is right, run in tests/: python -m node_cases {on}"
    if outcome == FAILS:
        pytest.xfail(failure_of(name, on)["reason"])


@pytest.mark.skipif(not onnx.__version__.startswith(f"{ONNX_RELEASE}."), reason="the record is of another release")
class TestRecord:
    def test_it_has_every_case(self):
        assert {name: row["operator"] for name, row in RESULTS.items()} == {n: operator_of(n) for n in all_cases()}

    def test_the_table_of_operators_is_current(self):
        assert table.PAGE.read_text(encoding="utf-8") == table.render(RESULTS), "run in tests/: python -m node_cases"


def test_each_failure_has_a_reason_and_each_reason_a_failure():
    failing = [(name, on) for name, row in RESULTS.items() for on, outcome in row.items() if outcome == FAILS]
    assert [pair for pair in failing if not failure_of(*pair)] == []
    used = [failure_of(*pair) for pair in failing]
    assert [failure["cases"] for failure in FAILURES if failure not in used] == []


@pytest.mark.parametrize("on", WITHOUT_THE_HOST)
def test_enough_cases_pass(on):
    outcomes = [row[on] for row in RESULTS.values()]
    assert set(outcomes) <= {DEVICE, HOST, FAILS}
    assert outcomes.count(FAILS) <= 0.04 * len(outcomes)
    assert outcomes.count(DEVICE) >= WITHOUT_THE_HOST[on] * len(outcomes)
