"""The spellings in which the three dialects differ."""

from dataclasses import dataclass, replace

from glinfer.errors import InputError


@dataclass(frozen=True)
class Glsl:
    """The words that a shader is printed with."""

    version: str
    attribute: str
    varying_vertex: str
    varying_frag: str
    texture2d: str
    output: str
    output_declaration: str


_ES_100 = Glsl("", "attribute", "varying", "varying", "texture2D", "gl_FragColor", "")
_ES_300 = Glsl("#version 300 es", "in", "out", "in", "texture", "outputColor", "out vec4 outputColor;")
_DIALECTS = {1: _ES_100, 2: _ES_300, 330: replace(_ES_300, version="#version 330 core")}


def get_glsl(version: int) -> Glsl:
    """The dialect of WebGL 1 (GLSL ES 1.00), of WebGL 2 (GLSL ES 3.00), or of desktop GL for 330."""
    if version not in _DIALECTS:
        raise InputError(f"there is no GLSL dialect {version!r}: choose 1, 2 or 330")
    return _DIALECTS[version]


def vertex_source(glsl: int) -> str:
    """The vertex shader of every draw. Only probes use its varying, which some GPUs interpolate coarsely."""
    words = get_glsl(glsl)
    return (
        f"{words.version}\n"
        f"{words.attribute} vec2 corner;\n"
        f"{words.varying_vertex} vec2 place;\n\n"
        "void main() {\n    place = corner;\n    gl_Position = vec4(corner, 0.0, 1.0);\n}\n"
    )
