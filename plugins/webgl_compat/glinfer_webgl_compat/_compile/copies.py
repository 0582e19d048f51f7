"""The shader that moves a kept tensor. Its sizes are uniforms, so it is compiled once."""

import functools

from glinfer_webgl_compat._compile.es100 import new_shader
from glinfer_webgl_compat._program import Format


@functools.cache
def reflowed_copy(glsl: int, format: Format, gathered: int) -> str:
    """Copies the `size2` texels of `texture0`, which has `size0` to a row, into rows of `size1`.

    If `gathered` is 4, each texel written holds the red channels of four.
    """
    shader, is_integer = new_shader(glsl, {}), format.endswith("ui")
    kind, sampler = "uvec4" if is_integer else "vec4", shader.sampler(0, is_integer)
    source_width, width, count = (shader.uniform(0) for _ in range(3))
    with shader.block(f"{kind} texel(int wanted)"):
        shader.line(f"int number = wanted < {count} ? wanted : 0;\nint y = floordiv_int(number, {source_width});")
        shader.line(f"return {shader.fetch(sampler, f'number - y * {source_width}', 'y')};")
    with shader.block("void main()"):
        shader.declare_position()
        shader.line(f"int first = (y * {width} + x) * {gathered};")
        reds = ", ".join(f"texel(first + {n}).x" for n in range(gathered))
        shader.write(["texel(first)" if gathered == 1 else f"{kind}({reds})"], kind)
    return shader.source(["copy into other rows"])
