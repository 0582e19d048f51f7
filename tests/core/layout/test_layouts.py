"""Texture layouts. The recorded cases are what onnxruntime-web 1.31.1 computes for those shapes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import glinfer
from glinfer import _registry
from glinfer.errors import InputError, PluginError, UnsupportedError
from glinfer.layout import Kind, Strategy, texture_layout

RECORDED = [json.loads(line) for line in (Path(__file__).parent / "texture_layouts.jsonl").read_text().splitlines()]
KINDS = ("unpacked", "unpacked_reversed", "packed", "packed_last_dimension")


def test_the_recorded_layouts_are_reproduced():
    assert len(RECORDED) == 68
    for case in RECORDED:
        layout = texture_layout(case["shape"], case["kind"], case["max_size"], strategy=case["strategy"])
        got = layout.width, layout.height, layout.channels, list(layout.texel_shape), list(layout.strides)
        assert got == tuple(case[key] for key in ("width", "height", "channels", "texel_shape", "strides")), case


@pytest.mark.parametrize("strategy", ["prefer_logical", "keep_original_size", "whole_rows"])
def test_every_layout_has_room_and_obeys_the_limit(strategy):
    rng, fitted = np.random.default_rng(0), 0
    for _ in range(500):
        shape, kind = rng.integers(1, 14, rng.integers(6)).tolist(), KINDS[rng.integers(4)]
        try:
            layout = texture_layout(shape, kind, 64, strategy)
        except UnsupportedError:
            assert strategy == "keep_original_size" or math.prod(shape) > 64 * 32
            continue
        fitted += 1
        assert max(layout.width, layout.height) <= 64
        assert layout.width * layout.height >= math.prod(layout.texel_shape)
        assert math.prod(layout.texel_shape) * layout.channels >= math.prod(shape)
    assert fitted > 250


def test_whole_rows_keeps_a_row_of_the_tensor_in_one_row_of_the_texture():
    layout = texture_layout([1, 56, 56, 36], "packed_last_dimension", 4096, "whole_rows")
    assert layout.width % 36 == 0 and layout.width > 36


@pytest.mark.parametrize("shape", [(28, 64), (7, 40), (1, 1000)])
def test_whole_rows_fills_a_rasterisers_blocks_and_several_of_its_tiles(shape):
    layout = texture_layout(shape, "unpacked", 4096, "whole_rows")
    assert layout.width > 64 and layout.height % 4 == 0


def test_an_empty_tensor_takes_one_texel():
    layout = texture_layout([0, 3], "packed", 64)
    assert (layout.width, layout.height, layout.texel_shape) == (1, 1, (0, 2))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([4099], "unpacked", 4096, "keep_original_size"), UnsupportedError, "4099 x 1 texels"),
        (([100, 100], "unpacked", 64), UnsupportedError, "limit is 64"),
        (([2], "pakced", 64), InputError, "choose one of unpacked, "),
        (([2], "packed", 64, "best"), InputError, "choose one of prefer_logical"),
        (([-1, 2], "packed", 64), InputError, r"\[-1, 2\]"),
        (([9], "unpacked", 64, Strategy("mean", lambda *_: (2, 2))), PluginError, "mean"),
    ],
)
def test_refusals_name_their_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        texture_layout(*arguments)


def test_a_texel_holds_one_element_or_four():
    with pytest.raises(PluginError, match="1 or 4"):
        Kind("triples", (3,))


def test_an_installed_plugin_adds_a_kind_and_a_strategy(monkeypatch):
    class Plugin:
        @glinfer.hookimpl
        def glinfer_layouts(self):
            return [Kind("columns", (4, 1)), Strategy("strip", lambda texels, kind, limit: (math.prod(texels), 1))]

    monkeypatch.setattr(_registry, "installed", lambda: _registry.Registry([Plugin()]))
    layout = texture_layout([9, 5], "columns", 64, "strip")
    assert (layout.width, layout.height, layout.channels, layout.texel_shape) == (15, 1, 4, (3, 5))
