"""The WGSL dialect prints the syntax tree of the kernels' language."""

import pytest

from glinfer.errors import PluginError

pytest.importorskip("glinfer_wgpu_gl")
from glinfer_wgpu_gl._compile.dialects.wgsl import _line

LINES = {
    "    const float a = float(b);": "    var a: f32 = f32(b);",
    "uvec2 later;": "var later: vec2u;",
    "for (int i = 0; i < n; i++) {": "for (var i: i32 = 0; i < n; i++) {",
    "vec4 mix_up(int row, vec4 from) {": "fn mix_up(row: i32, from_: vec4f) -> vec4f {",
    "void run() {": "fn run() {",
    "x += a <= b ? c : d;": "x += select((d), (c), (a <= b));",
    "return a ? b : c ? d : e;": "return select((select((e), (d), (c))), (b), (a));",
    "x = a ? b ? c : d : e;": "x = select((e), (select((d), (c), (b))), (a));",
    "f(a == b ? 1 : 2, t[c ? 3 : 4]);": "f(select((2), (1), (a == b)), t[select((4), (3), (c))]);",
    "barrier(); // is a float ready? no: wait": "workgroupBarrier(); // is a float ready? no: wait",
    "} else if (int(x) > 0) {": "} else if (i32(x) > 0) {",
}


@pytest.mark.parametrize("line", LINES)
def test_each_construct(line):
    assert _line(line) == LINES[line]


@pytest.mark.parametrize("line", ["x = a ? b;", "x = f(a ? b : c"])
def test_half_a_statement_is_an_error_that_quotes_it(line):
    with pytest.raises(PluginError, match="x = "):
        _line(line)
