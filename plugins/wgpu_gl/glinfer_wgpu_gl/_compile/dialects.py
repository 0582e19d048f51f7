"""Prints a module as GLSL 4.30 or as WGSL. The first uniform is always 0, and the second is the first workgroup."""

import functools
import re
from collections.abc import Callable

from glinfer_wgpu_gl._compile.linking import Module

_OPAQUE_ZERO = "uint opaque_zero() {\n    return uint(uniforms.sizes[0].x);\n}\n\n"


def glsl(module: Module, version: str = "#version 430") -> str:
    lines = [version, f"layout(local_size_x = {module.threads}) in;"]
    lines.append(f"layout(std140, binding = 0) uniform Uniforms {{ ivec4 sizes[{module.uniform_vectors}]; }} uniforms;")
    for slot, binding in enumerate(module.bindings):
        access = "writeonly" if binding.writable else "readonly"
        block = f"Buffer{slot} {{ {binding.element} {binding.name}[]; }}"
        lines.append(f"layout(std430, binding = {slot}) restrict {access} buffer {block};")
    lines += [f"shared {kind} {name}[{count}];" for name, (kind, count) in module.shared.items()]
    group = "int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) + uniforms.sizes[0].y"
    main = f"\nvoid main() {{\n    run(int(gl_LocalInvocationID.x), {group});\n}}\n"
    return "\n".join(lines) + "\n\n" + _OPAQUE_ZERO + module.code + main


def wgsl(module: Module) -> str:
    lines = [f"struct Uniforms {{ sizes: array<vec4i, {module.uniform_vectors}> }}"]
    lines.append("@group(0) @binding(0) var<uniform> uniforms: Uniforms;")
    for slot, binding in enumerate(module.bindings, 1):
        access = "read_write" if binding.writable else "read"
        lines.append(
            f"@group(0) @binding({slot}) var<storage, {access}> {binding.name}: array<{_WORDS[binding.element]}>;"
        )
    lines += [
        f"var<workgroup> {name}: array<{_WORDS[kind]}, {count}>;" for name, (kind, count) in module.shared.items()
    ]
    code = "\n".join(map(_wgsl_line, (_OPAQUE_ZERO + module.code).splitlines()))
    main = f"""
@compute @workgroup_size({module.threads})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u,
        @builtin(num_workgroups) grid: vec3u) {{
    run(i32(thread), i32(id.y * grid.x + id.x) + uniforms.sizes[0].y);
}}
"""
    return "\n".join(lines) + "\n\n" + code + "\n" + main


_TYPES = {"float": "f32", "int": "i32", "uint": "u32", "bool": "bool"} | {
    f"{prefix}vec{n}": f"vec{n}{prefix or 'f'}" for prefix in ("", "i", "u") for n in (2, 3, 4)
}
_RESERVED = (
    "alias as async await crate enum fn from get impl let loop macro match meta mod module move mut new null of "
    "operator override pass precision pub ref require resource self set static super target trait type union unless "
    "use var where with yield"
)
_WORDS = {
    **_TYPES,
    **{word: f"{word}_" for word in _RESERVED.split()},
    "barrier": "workgroupBarrier",
    "inversesqrt": "inverseSqrt",
    "roundEven": "round",
    "packHalf2x16": "pack2x16float",
    "unpackHalf2x16": "unpack2x16float",
    "floatBitsToInt": "bitcast<i32>",
    "floatBitsToUint": "bitcast<u32>",
    "intBitsToFloat": "bitcast<f32>",
    "uintBitsToFloat": "bitcast<f32>",
}
_WORD = re.compile(rf"\b(?:{'|'.join(_WORDS)})\b")
_TYPE = "|".join(_TYPES.values())
_FUNCTION = re.compile(rf"(void|{_TYPE}) (\w+)\((.*)\) \{{")
_DECLARATION = re.compile(rf"(\s*(?:for \()?)(?:const )?({_TYPE}) (\w+) = ")
_TERNARY = re.compile(r"(.*? [-+*]?= |\s*return )(.+) \? (.+) : (.+);")


@functools.lru_cache(4096)  # shaders have most of their lines in common
def _wgsl_line(line: str) -> str:
    code, slashes, comment = line.partition("//")
    code = _WORD.sub(lambda word: _WORDS[word[0]], code)
    if function := _FUNCTION.match(code):
        kind, name, parameters = function.groups()
        parameters = re.sub(r"(\w+) (\w+)", r"\2: \1", parameters)
        code = f"fn {name}({parameters}){'' if kind == 'void' else f' -> {kind}'} {{"
    elif declaration := _DECLARATION.match(code):
        code = f"{declaration[1]}var {declaration[3]}: {declaration[2]} = {code[declaration.end() :]}"
    if " ? " in code and (ternary := _TERNARY.match(code)):
        code = f"{ternary[1]}select(({ternary[4]}), ({ternary[3]}), ({ternary[2]}));"
    return code + slashes + comment


PRINTERS: dict[str, Callable[[Module], str]] = {
    "glsl": glsl,
    "essl": functools.partial(glsl, version="#version 310 es\nprecision highp float;\nprecision highp int;"),
    "wgsl": wgsl,
}
