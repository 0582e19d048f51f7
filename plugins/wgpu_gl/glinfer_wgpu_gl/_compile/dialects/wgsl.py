"""The WGSL dialect, printed from the syntax tree of the kernels' code."""

import functools

from glinfer_wgpu_gl._compile.dialects.syntax import Brackets, Conditional, Function, Node, Tree, Variable, parse
from glinfer_wgpu_gl._compile.linking import Module

_RESERVED = (
    "alias as async await crate enum fn from get impl let loop macro match meta mod module move mut new null of "
    "operator override pass precision pub ref require resource self set static super target trait type union unless "
    "use var where with yield"
)
#: WGSL's spelling of each type and built-in function that differs, and of each name that it reserves.
_NAMES = {
    "float": "f32",
    "int": "i32",
    "uint": "u32",
    **{f"{prefix}vec{n}": f"vec{n}{prefix or 'f'}" for prefix in ("", "i", "u") for n in (2, 3, 4)},
    "barrier": "workgroupBarrier",
    "inversesqrt": "inverseSqrt",
    "roundEven": "round",
    "packHalf2x16": "pack2x16float",
    "unpackHalf2x16": "unpack2x16float",
    "floatBitsToInt": "bitcast<i32>",
    "floatBitsToUint": "bitcast<u32>",
    "intBitsToFloat": "bitcast<f32>",
    "uintBitsToFloat": "bitcast<f32>",
    **{word: f"{word}_" for word in _RESERVED.split()},
}


def print_module(module: Module) -> str:
    lines = [f"struct Uniforms {{ sizes: array<vec4i, {module.uniform_vectors}> }}"]
    lines.append("@group(0) @binding(0) var<uniform> uniforms: Uniforms;")
    for slot, binding in enumerate(module.bindings, 1):
        access, array = "read_write" if binding.writable else "read", f"array<{_node(binding.element)}>"
        lines.append(f"@group(0) @binding({slot}) var<storage, {access}> {binding.name}: {array};")
    lines += [f"var<workgroup> {name}: array<{_node(kind)}, {count}>;" for name, (kind, count) in module.shared.items()]
    main = f"""
@compute @workgroup_size({module.threads})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u,
        @builtin(num_workgroups) grid: vec3u) {{
    run(i32(thread), i32(id.y * grid.x + id.x) + uniforms.sizes[0].y);
}}
"""
    return "\n".join([*lines, "", *map(_line, module.code.splitlines()), main])


@functools.lru_cache(16384)  # shaders have most of their lines in common
def _line(line: str) -> str:
    return _tree(parse(line))


def _tree(tree: Tree) -> str:
    return "".join([_NAMES.get(node, node) if type(node) is str else _node(node) for node in tree])


def _node(node: Node) -> str:
    match node:
        case Brackets(opening, inside, closing):
            return opening + _tree(inside) + closing
        case Variable(kind, name):
            return f"var {_node(name)}: {_node(kind)}"
        case Conditional(condition, yes, no):
            # In parentheses, or `a < b, c > d` would be read as a list of template arguments.
            return f"select({', '.join(f'({_tree(part).strip()})' for part in (no, yes, condition))})"
        case Function(kind, name, parameters):
            listed = ", ".join(f"{_node(x.name)}: {_node(x.kind)}" for x in parameters)
            return f"fn {_node(name)}({listed})" + ("" if kind == "void" else f" -> {_node(kind)}")
    return _NAMES.get(node, node)
