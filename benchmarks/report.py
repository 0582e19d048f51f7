"""Turns the benchmark's figures into speed.md and speed.svg. Run by itself, it remakes them from docs/speed.json."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from generation import LONG, PROMPT
from measurements import PRODUCT_SIDE
from networks import HALF_CASES, INT8_CASES, MAIN_CASES, OTHER_CASES, Case

DOCS = Path(__file__).parent.parent / "docs"
_TITLES = {
    "provider": "WebGPU provider",
    "webgpu": "WebGPU provider",
    "torch-graph": "PyTorch",
    "llama.cpp": "llama.cpp",
    "cpu": "onnxruntime CPU",
}
_PEERS = "provider", "torch-graph"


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

    def mean_speedup(self, peer: str, cases: Sequence[Case]) -> float | None:
        ratios = [ratio for case in cases if (ratio := self.speedup("vulkan", peer, case))]
        return statistics.geometric_mean(ratios) if ratios else None


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _text(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def _title(engine: str) -> str:
    return _TITLES.get(engine, f"`{engine}`")


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _times(figures: _Figures, cases: Sequence[Case], ours: Sequence[str], peers: Sequence[str] = _PEERS) -> str:
    if not any(figures.ms(engine, case) for engine in ours for case in cases):
        return ""

    def row(case: Case) -> list[str]:
        times = [_text(figures.ms(engine, case)) for engine in (*ours, *peers)]
        ratios = [_text(figures.speedup("vulkan", peer, case)) for peer in peers]
        memory = _text(_ratio(figures.of("vulkan", case, "peak_bytes"), 2**20), ".0f")
        return [str(case), *times, *ratios, *(_text(figures.of(x, case, "error"), ".1e") for x in ours[:2]), memory]

    header = ["case", *map(_title, (*ours, *peers)), *(f"{_title(peer)} / `vulkan`" for peer in peers)]
    means = [f"**{_text(figures.mean_speedup(peer, cases))}**" for peer in peers]
    last = [["geometric mean", *[""] * (len(ours) + len(peers)), *means, "", "", ""]] if peers else []
    return table([*header, *(f"error on `{x}`" for x in ours[:2]), "peak MiB"], [*map(row, cases), *last])


def _decoders(results: dict) -> str:
    def row(name: str, engine: str, found: dict) -> list[str]:
        rates = [_text(found.get(part), ",.0f") for part in ("prompt", "decoding", "long")]
        waits = (
            [_text(found["chat"]["first"]), ", ".join(_text(x, ".3f") for x in found["chat"]["worst"])]
            if "chat" in found
            else ["-"] * 2
        )
        return [
            f"{name}: {_title(engine)}",
            *rates,
            *waits,
            _text(found.get("memory")),
            _text(_ratio(found.get("host_bytes"), 1e9)),
        ]

    found = sorted(((name, x, one) for x, each in results.items() for name, one in each.items()), key=lambda x: x[0])
    header = [
        "",
        f"prompt of {PROMPT}",
        "decoding",
        f"after {LONG:,}",
        "a chat's first token, s",
        "its three worst steps, s",
    ]
    return table([*header, "device memory / weights and cache", "host GB"], (row(*one) for one in found))


def _pipelines(results: dict) -> str:
    def row(name: str) -> list[str]:
        found = [each[name] for each in results.values()]
        transfers = next((one["transfers"] for one in found if "transfers" in one), None)
        return [name, *(_text(one.get("ms")) for one in found), _text(transfers), _text(found[0].get("error"), ".0e")]

    names = dict.fromkeys(name for each in results.values() for name in each)
    return table(["", *map(_title, results), "its transfers at 10 GB/s", "error"], map(row, names))


def _ranges(results: dict) -> str:
    rows = [
        [case, *map(_text, (*times, times[0] / times[1]))]
        for sizes in results.values()
        for case, times in sizes.items()
        if case != "failed"
    ]
    return table(["case", "one plan for all sizes", "a plan for this size", "ratio"], rows) if rows else ""


def _starts(results: dict) -> str:
    models = dict.fromkeys(model for each in results.values() for model in each)
    rows = [
        [model, *(_text(each[model][n].get("seconds")) for n in (0, 1) for each in results.values())]
        for model in models
    ]
    return table(["", *(f"{_title(engine)}, {which}" for which in ("first", "later") for engine in results)], rows)


def _products(results: dict) -> str:
    rows = [[x, *(_text(each[x].get("tflops"), ".0f") for each in results.values())] for x in ("float32", "float16")]
    return table(["", *map(_title, results)], rows)


def _page(figures: _Figures) -> str:
    results = figures.results
    versions = ", ".join(f"{name} {version}" for name, version in results["machine"]["versions"].items())
    failures = [
        f"- {_title(engine)} on {case}: {figure['failed']}"
        for part in ("cases", "pipelines", "ranges", "decode")
        for engine, cases in results.get(part, {}).items()
        for case, figure in cases.items()
        if "failed" in figure and engine != "webgpu-capture"
    ]
    sections = {
        "Float32, in ms": _times(figures, MAIN_CASES, ("vulkan", "gl", "wgpu")),
        "Other networks and sizes, in ms": _times(figures, OTHER_CASES, ("vulkan", "gl")),
        "Float16, in ms": _times(figures, HALF_CASES, ("vulkan", "gl")),
        "Int8, in ms": _times(figures, INT8_CASES, ("vulkan", "gl"), ()),
        "The ends of pipelines, in ms": _pipelines(results.get("pipelines", {})),
        "Sizes that change, in ms on `vulkan`": _ranges(results.get("ranges", {}).get("vulkan", {})),
        "4-bit decoders, in tokens a second": _decoders(results.get("decode", {})),
        "From opening the file to the first result, in seconds": _starts(results.get("start", {})),
        f"A {PRODUCT_SIDE}-square product, in TFLOP/s": _products(results.get("product", {})),
        "What did not run": "\n".join(failures),
    }
    opening = [
        "# Measured speed",
        "<!-- Written by benchmarks/speed.py. -->",
        f"One run on {figures.of('vulkan', MAIN_CASES[0], 'device')}; {versions}.\n"
        "[Performance](performance.md#the-benchmark) gives the method. A case is a network, its batch, and its\n"
        "side or tokens. A dash is a figure that the run did not measure.",
        "![Speed relative to onnxruntime's WebGPU provider](speed.svg)",
    ]
    return "\n\n".join([*opening, *(f"## {title}\n\n{text}" for title, text in sections.items() if text)]) + "\n"


def _chart(figures: _Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    bars = {
        "vulkan": ("glinfer on Vulkan", "#1b6ca8"),
        "gl": ("glinfer on OpenGL", "#7fb8e0"),
        "torch-graph": ("PyTorch on CUDA", "#e8a33d"),
    }
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    groups = {"float32": [case for case in MAIN_CASES if case.batch == 1], "float16": HALF_CASES}
    panels = figure.subplots(1, 2, sharey=True, width_ratios=list(map(len, groups.values())))
    for axes, (title, cases) in zip(panels, groups.items(), strict=True):
        for n, (engine, (label, colour)) in enumerate(bars.items()):
            heights = [figures.speedup(engine, "provider", case) or 0 for case in cases]
            axes.bar([place + 0.27 * (n - 1) for place in range(len(cases))], heights, 0.27, color=colour, label=label)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(
            range(len(cases)), [f"{x.network.replace('_', ' ')}\nbatch {x.batch}" for x in cases], fontsize=8
        )
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("times as fast as onnxruntime's\nWebGPU provider")
    panels[0].legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(results: dict, folder: Path) -> None:
    figures = _Figures(results)
    (folder / "speed.md").write_text(_page(figures), encoding="utf-8")
    _chart(figures, folder / "speed.svg")


if __name__ == "__main__":
    write(json.loads((DOCS / "speed.json").read_text()), DOCS)
