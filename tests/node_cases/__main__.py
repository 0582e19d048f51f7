"""Record ONNX's node tests on some backends, and write docs/operators.md. With no backend, only write the page."""

import argparse
import re

from node_cases import table
from node_cases.results import BACKENDS, failure_of, read_results, write_results
from node_cases.running import CRASHES, FAILS, all_cases, operator_of, run_case


def record(backend, pattern):
    outcomes = {}
    for name in filter(re.compile(pattern).search, all_cases()):
        outcomes[name], detail = run_case(name, backend)
        if outcomes[name] == CRASHES or (outcomes[name] == FAILS and not failure_of(name, backend)):
            print(f"{backend} {name} needs a fix, or a reason in failures.toml: {detail[:300]}", flush=True)
    recorded = read_results()
    results = {name: recorded.get(name, {}) | {"operator": operator_of(name)} for name in all_cases()}
    for name, outcome in outcomes.items():
        results[name][backend] = outcome
    write_results(results)


parser = argparse.ArgumentParser(prog="python -m node_cases", description=__doc__)
parser.add_argument("backends", nargs="*", metavar="BACKEND", help=", ".join(BACKENDS))
parser.add_argument("-k", dest="pattern", default="", help="only the cases whose names match this regular expression")
arguments = parser.parse_args()
if unknown := set(arguments.backends) - set(BACKENDS):
    parser.error(f"there is no backend {', '.join(sorted(unknown))}")
for chosen in arguments.backends:
    record(chosen, arguments.pattern)
table.PAGE.write_text(table.render(read_results()), encoding="utf-8")
