"""Times one session across a range of sizes, against sessions of the same model with each size fixed."""

import dataclasses
from pathlib import Path

import onnx
from measurements import median_ms
from networks import Case

#: For each network, its batches and sizes in the order in which the one session meets them.
CASES = {
    "minilm_l6": [(1, 128), (1, 9), (4, 50), (1, 512), (32, 200)],
    "resnet50": [(1, 224), (3, 160), (16, 224)],
    "detector": [(1, 640), (1, 320), (4, 480)],
}
_ROUNDS = 3

_prepared: list[tuple] = []


def _fixed(case: Case, folder: Path) -> onnx.ModelProto:
    model = onnx.load(case.path(folder))
    for value, array in zip(model.graph.input, case.feeds().values(), strict=True):
        for axis, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            axis.dim_value = size
    return model


def prepare(engine: str, network: str, folder: Path) -> dict:
    import glinfer

    first = Case(network, 1, 1)
    free = glinfer.InferenceSession(first.path(folder), engine)
    for batch, size in CASES[network]:
        case = dataclasses.replace(first, batch=batch, size=size)
        sessions, feeds = (free, glinfer.InferenceSession(_fixed(case, folder), engine)), case.feeds()
        for session in sessions:
            session.run(None, feeds)
        _prepared.append((case, sessions, feeds))
    return {}


def warm_run(engine: str, network: str, folder: Path, warming: float) -> dict:
    """For each size, the ms with free axes and with fixed ones. The two take turns, since a card's clocks drift."""

    def both(sessions: tuple, feeds: dict, seconds: float) -> list[float]:
        return [median_ms(lambda session=session: session.run(None, feeds), seconds) for session in sessions]

    both(*_prepared[0][1:], warming / 2)
    return {
        str(case): list(map(min, zip(*(both(sessions, feeds, 0.06) for _ in range(_ROUNDS)), strict=True)))
        for case, sessions, feeds in _prepared
    }
