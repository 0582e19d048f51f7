"""Turns the benchmark's figures into speed.md and speed.svg. Run by itself, it remakes them from docs/speed.json."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from measurements import CACHED_TOKENS, DECODED_TOKENS, PRODUCT_SIDE
from networks import MAIN_CASES, OTHER_CASES, Case

DOCS = Path(__file__).parent.parent / "docs"
#: The engines that are not timed on the other networks.
MAIN_ONLY = ("gl-float16", "torch-graph")
_OURS = ("gl", "wgpu")
_TITLES = {
    "gl": "`gl`",
    "wgpu": "`wgpu`",
    "provider": "WebGPU provider",
    "webgpu": "WebGPU provider",
    "torch": "PyTorch",
    "torch-graph": "PyTorch, CUDA graph",
    "cpu": "onnxruntime CPU",
}


class _Figures:
    def __init__(self, results: dict) -> None:
        self.results = results

    def of(self, engine: str, case: Case, name: str) -> float | None:
        return self.results.get("cases", {}).get(engine, {}).get(str(case), {}).get(name)

    def ms(self, engine: str, case: Case) -> float | None:
        if engine != "provider":
            return self.of(engine, case, "ms")
        return min(filter(None, (self.ms(mode, case) for mode in ("webgpu", "webgpu-capture"))), default=None)

    def speedup(self, engine: str, peer: str, case: Case) -> float | None:
        return _ratio(self.ms(peer, case), self.ms(engine, case))

    def mean_speedup(self, engine: str, peer: str, cases: Sequence[Case]) -> float | None:
        ratios = [self.speedup(engine, peer, case) for case in cases]
        return statistics.geometric_mean(ratios) if all(ratios) else None


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _text(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _times(figures: _Figures, cases: Sequence[Case], engines: Sequence[str]) -> str:
    rows = [
        [str(case), *(_text(figures.ms(engine, case)) for engine in engines)]
        + [_text(figures.speedup(engine, "provider", case)) for engine in _OURS]
        for case in cases
    ]
    means = [f"**{_text(figures.mean_speedup(engine, 'provider', cases))}**" for engine in _OURS]
    header = ["case", *(_TITLES[engine] for engine in engines), *(f"provider / `{engine}`" for engine in _OURS)]
    against_torch = ", and ".join(
        f"`{engine}` is {_text(figures.mean_speedup(engine, 'torch', cases))} times" for engine in _OURS
    )
    table = _table(header, [*rows, ["geometric mean", *[""] * len(engines), *means]])
    return f"{table}\n\nAs a geometric mean, {against_torch} as fast as eager PyTorch."


def _resources(figures: _Figures) -> str:
    card = max((x["tflops"] for x in figures.results.get("product", {}).values() if "tflops" in x), default=None)

    def row(case: Case) -> list[str]:
        flops, peak, needed = (figures.of("gl", case, name) for name in ("flops", "peak_bytes", "needed_bytes"))
        tflops = _ratio(_ratio(flops, figures.ms("gl", case)), 1e9)
        return [
            str(case),
            _text(figures.of("gl", case, "error"), ".0e"),
            _text(figures.of("gl", case, "dispatches"), "d"),
            _text(_ratio(tflops, card), ".0%"),
            _text(_ratio(peak, 2**20), ".0f"),
            _text(_ratio(peak, needed)),
        ]

    header = ["case", "error", "dispatches", f"share of {_text(card, '.1f')} TFLOP/s", "peak MiB", "peak / needed"]
    return _table(header, map(row, MAIN_CASES + OTHER_CASES))


def _halves(figures: _Figures) -> str:
    rows = [
        [
            str(case),
            _text(figures.ms("gl-float16", case)),
            _text(figures.speedup("gl-float16", "gl", case)),
            _text(figures.of("gl-float16", case, "error"), ".0e"),
            _text(_ratio(figures.of("gl-float16", case, "peak_bytes"), 2**20), ".0f"),
        ]
        for case in MAIN_CASES
    ]
    return _table(["case", "ms", "float32 / float16", "error", "peak MiB"], rows)


def _singles(results: dict) -> str:
    engines = ("gl", "wgpu", "webgpu", "torch")

    def row(title: str, part: str, name: str, form: str, position: int | None = None) -> list[str]:
        found = [results.get(part, {}).get(engine) for engine in engines]
        found = [x if x is None or position is None else x[position] for x in found]
        return [title, *(_text(x and x.get(name), form) for x in found)]

    decoding = f"GPT-2's size, tokens {CACHED_TOKENS} to {CACHED_TOKENS + DECODED_TOKENS}, cache on the device"
    rows = [
        row(f"{decoding}: tokens a second", "decode", "tokens_per_second", ".0f"),
        row("ResNet-50, from opening to the first result, caches empty: seconds", "start", "seconds", ".2f", 0),
        row("The same on a second start", "start", "seconds", ".2f", 1),
        row(f"A {PRODUCT_SIDE}-square product, all on the device: TFLOP/s", "product", "tflops", ".1f"),
    ]
    measured = [cells for cells in rows if set(cells[1:]) != {"-"}]
    return _table(["", *(_TITLES[engine] for engine in engines)], measured)


def _page(figures: _Figures) -> str:
    results = figures.results
    versions = results["machine"]["versions"]
    devices = "; ".join(filter(None, (figures.of(engine, MAIN_CASES[0], "device") for engine in _OURS)))
    failures = [
        f"- `{engine}` on {case}: {figure['failed']}"
        for engine, cases in results.get("cases", {}).items()
        for case, figure in cases.items()
        if "failed" in figure
    ]
    sections = [
        "# Measured speed",
        "<!-- Written by benchmarks/speed.py. -->",
        f"One run on {devices}; {', '.join(f'{name} {version}' for name, version in versions.items())}.\n"
        "[Performance](performance.md) gives the method. A case is a network, its batch, and its side or tokens.\n"
        "A dash is a figure that the run did not measure.",
        "![Speed relative to onnxruntime's WebGPU provider](speed.svg)",
        "## Warm runs, in ms",
        _times(figures, MAIN_CASES, ("gl", "wgpu", "provider", "torch", "torch-graph", "cpu")),
        "## Other networks and sizes, in ms",
        _times(figures, OTHER_CASES, ("gl", "wgpu", "provider", "torch", "cpu")),
        "## Other measures",
        _singles(results),
        "## Error, work and memory on `gl`",
        _resources(figures),
        '## `precision="float16"` on `gl`',
        _halves(figures),
        *(["## What did not run", "\n".join(failures)] if failures else []),
    ]
    return "\n\n".join(sections) + "\n"


def _chart(figures: _Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    colours = {"gl": "#1b6ca8", "wgpu": "#7fb8e0", "torch": "#e8a33d", "torch-graph": "#f3d19c"}
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    for n, (engine, colour) in enumerate(colours.items()):
        heights = [figures.speedup(engine, "provider", case) or 0 for case in MAIN_CASES]
        places = [place + 0.2 * n - 0.3 for place in range(len(heights))]
        axes.bar(places, heights, 0.2, color=colour, label=_TITLES[engine].strip("`"))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(MAIN_CASES)), [f"{case.network}\nbatch {case.batch}" for case in MAIN_CASES])
    axes.set_ylabel("times as fast as the WebGPU provider")
    axes.legend(frameon=False, ncols=2)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(results: dict, folder: Path) -> None:
    figures = _Figures(results)
    (folder / "speed.md").write_text(_page(figures), encoding="utf-8")
    _chart(figures, folder / "speed.svg")


if __name__ == "__main__":
    write(json.loads((DOCS / "speed.json").read_text()), DOCS)
